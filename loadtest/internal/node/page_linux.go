package node

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

var (
	fencedBlock = regexp.MustCompile("(?ms)^ *```\\w*\n(.*?)^ *```$")
	// A line that ends with a backslash, a pipe or && continues on the next.
	shellCommand = regexp.MustCompile(`(?:.*(?:\\|\||&&)\n)*.+`)
)

// Page holds the code blocks of a page of the manual.
type Page struct {
	t      lab.T
	name   string
	blocks []string
}

// ReadPage reads a page, whose path starts at the top of the source tree.
// Placeholders are pairs of a whole word, such as NODE, and its replacement.
func ReadPage(t lab.T, name string, placeholders ...string) *Page {
	t.Helper()
	root, err := lab.ModuleRoot()
	if err != nil {
		t.Fatalf("find %s: %v", name, err)
	}
	text, err := os.ReadFile(filepath.Join(root, name))
	if err != nil {
		t.Fatalf("%v", err)
	}
	for pair := range slices.Chunk(placeholders, 2) {
		text = regexp.MustCompile(`\b`+regexp.QuoteMeta(pair[0])+`\b`).ReplaceAllLiteral(text, []byte(pair[1]))
	}
	p := &Page{t: t, name: name}
	for _, match := range fencedBlock.FindAllSubmatch(text, -1) {
		p.blocks = append(p.blocks, string(match[1]))
	}
	return p
}

// Text is the one code block that has the words in it, such as a file's example.
func (p *Page) Text(words string) string {
	p.t.Helper()
	return p.only("code blocks", p.blocks, words)
}

func (p *Page) command(words string) string {
	p.t.Helper()
	return p.only("commands", shellCommand.FindAllString(strings.Join(p.blocks, "\n"), -1), words)
}

// only counts texts that are the same as one.
func (p *Page) only(kind string, texts []string, words string) string {
	p.t.Helper()
	found := slices.DeleteFunc(slices.Clone(texts), func(text string) bool { return !strings.Contains(text, words) })
	if found = slices.Compact(found); len(found) != 1 {
		p.t.Fatalf("%s has %d %s with %q, want one: %q", p.name, len(found), kind, words, found)
	}
	return found[0]
}
