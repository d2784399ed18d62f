package policy

import (
	"cmp"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"
)

var blockHeader = regexp.MustCompile(`^( *)["']?[\w.-]+["']?: +\|[-+]? *(#.*)?\n`)

// liftBlocks moves the text under each "key: |" to r.blocks, and leaves empty lines.
// The meter would take a policy in such a block for one long collection.
func (r *report) liftBlocks(text string) string {
	var rest strings.Builder
	for number := 1; text != ""; number++ {
		line := firstLine(text)
		rest.WriteString(line)
		text = text[len(line):]
		header := blockHeader.FindStringSubmatch(line)
		if header == nil {
			continue
		}
		var block strings.Builder
		start, indent := number, ""
		for ; text != ""; number++ {
			line = firstLine(text)
			content := strings.TrimLeft(line, " ")
			if content != "\n" {
				if indent = cmp.Or(indent, line[:len(line)-len(content)]); len(indent) <= len(header[1]) || !strings.HasPrefix(line, indent) {
					break
				}
			}
			block.WriteString(strings.TrimPrefix(line, indent))
			rest.WriteByte('\n')
			text = text[len(line):]
		}
		r.blocks[start] = block.String()
	}
	return rest.String()
}

// restoreBlocks gives the nodes the text that liftBlocks took.
func (r *report) restoreBlocks(node *yaml.Node) {
	if block, found := r.blocks[node.Line]; found && node.Style&yaml.LiteralStyle != 0 {
		node.Value = block
	}
	for _, child := range node.Content {
		r.restoreBlocks(child)
	}
}

func firstLine(text string) string {
	for line := range strings.Lines(text) {
		return line
	}
	return ""
}
