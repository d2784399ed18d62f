package policy

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// readPolicyYAML returns the root of the file's one document, or nil after recording a
// problem.
func (r *fileReader) readPolicyYAML(data []byte) *yaml.Node {
	if len(data) > maxFileSize {
		r.add(1, "the file is larger than the limit of 1 MiB; use wildcards or annotations in place of many rules")
		return nil
	}
	root := r.readDocument(data)
	if root == nil && len(r.problems) == 0 {
		r.add(1, `the file is empty; a policy without rules is "version: 1" and "rules: []"`)
	}
	return root
}

// readDocument returns nil after recording a problem, and also for an empty file.
func (r *fileReader) readDocument(data []byte) (root *yaml.Node) {
	text, ok := r.decodeText(data)
	if !ok {
		return nil
	}
	// After --- a document in braces cannot be a key, so the parser need not queue all of it.
	if rest := strings.TrimLeft(text, " \n"); strings.HasPrefix(rest, "{") {
		text = strings.Repeat("\n", strings.Count(text, "\n")-strings.Count(rest, "\n")) + "--- " + rest
	}
	r.lines = strings.Split(text, "\n")
	input := &meter{text: text, heldNodes: r.heldNodes}
	loader, err := input.newLoader()
	for err == nil {
		var document yaml.Node
		switch err = loader.Load(&document); {
		case err != nil, len(document.Content) == 0 || isNull(document.Content[0]):
			// A stray --- says nothing.
		case root != nil:
			r.add(document.Line, "a second document starts here; the file must be one document, so join the two")
			return nil
		default:
			root = document.Content[0]
		}
	}
	switch {
	case input.exceeded:
		r.add(input.line(), "the file passes the limit of about %d values, of which one in a long [...] or {...} counts four times; use wildcards, or a list with \"- \"", maxValues)
	case !errors.Is(err, io.EOF):
		r.addSyntax(err)
	case root != nil && r.withinLimits(root):
		r.heldNodes += r.size.values
		return root
	}
	return nil
}

// decodeText turns the encodings and line ends of editors into UTF-8 and LF.
func (r *fileReader) decodeText(data []byte) (string, bool) {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(encodingWithoutBOM(data).NewDecoder()), data) // bad input becomes U+FFFD
	if len(data)%2 != 0 && bytes.Contains(data, []byte{0}) && bytes.HasSuffix(decoded, []byte("\ufffd")) {
		r.add(1, "the file is UTF-16 and ends in half a character; it may have been cut short")
		return "", false
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimLeft(string(decoded), "\ufeff"))

	number := 0
	for line := range strings.Lines(text) {
		number++
		code, _, _ := strings.Cut(line, "#")
		switch {
		case !utf8.ValidString(line):
			r.add(number, "this line is not UTF-8; save the file as UTF-8")
		case strings.ContainsFunc(line, isControl):
			r.add(number, "this line has a control character; save the file as plain UTF-8 text")
		case strings.Contains(code, "\u00a0"):
			r.add(number, "this line has no-break spaces, as text copied from a web page can; use plain spaces")
		case strings.HasPrefix(line, "```"):
			r.add(number, "this line is a Markdown fence; remove it")
		case strings.HasPrefix(line, "%TAG") && len(line) > maxTagLine:
			r.add(number, "this %%TAG directive passes the limit of %d bytes; remove it", maxTagLine)
		default:
			continue
		}
		return "", false
	}
	return text, true
}

// isControl reports whether a character is a control character. That includes line breaks
// that YAML parsers see and editors do not, which could hide a rule in a comment.
func isControl(c rune) bool {
	return c < ' ' && c != '\t' && c != '\n' || c >= 0x7f && c <= 0x9f || c == '\u2028' || c == '\u2029'
}

// encodingWithoutBOM follows the YAML specification: a zero byte in the first character means UTF-16.
func encodingWithoutBOM(data []byte) encoding.Encoding {
	switch bytes.IndexByte(data, 0) {
	case 0:
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case 1:
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	return encoding.Nop
}

// addSyntax records an error of the YAML parser, with plainer words for the usual causes.
func (r *fileReader) addSyntax(err error) {
	var syntax *yaml.LoadError
	if !errors.As(err, &syntax) {
		r.add(1, "this is not valid YAML: %v", err)
		return
	}
	number := min(max(syntax.Mark.Line, 1), len(r.lines))
	line := r.lines[number-1]
	indent := line[:len(line)-len(strings.TrimLeft(line, " \t-"))]
	switch {
	case strings.Contains(indent, "\t"):
		r.add(number, "this line is indented with a tab; YAML needs spaces")
	case strings.Contains(syntax.Message, "max depth"):
		r.addTooDeep(number)
	case strings.Contains(line, "*") && strings.Contains(syntax.ContextMsg+syntax.Message, "alias"), strings.Contains(syntax.Message, "unknown anchor"):
		r.add(number, `%s; a value that starts with * needs quotes, as in "*"`, syntax.Message)
	case strings.Contains(line, "${") && strings.Contains(syntax.Message, "expected ','"):
		r.add(number, `%s; inside [...] or {...}, a template needs quotes, as in "k8s.${namespace}"`, syntax.Message)
	case strings.Contains(line, ": !"):
		r.add(number, "a value that starts with ! needs quotes")
	case syntax.ContextMsg != "" && syntax.ContextMark.Line > 0 && syntax.ContextMark.Line != number:
		r.add(number, "this is not valid YAML: %s, %s that starts on line %d", syntax.Message, syntax.ContextMsg, syntax.ContextMark.Line)
	default:
		r.add(number, "this is not valid YAML: %s", syntax.Message)
	}
}

// hasBareTag reports whether a value starts with an unquoted "! ". YAML drops that mark,
// which would turn the selector "! canary" into its opposite.
func (r *fileReader) hasBareTag(node *yaml.Node) bool {
	if node.Line < 1 || node.Line > len(r.lines) {
		return false
	}
	column := 0
	for offset := range r.lines[node.Line-1] {
		if column++; column == node.Column {
			return strings.HasPrefix(r.lines[node.Line-1][offset:], "! ")
		}
	}
	return false
}
