package fleet

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// namesShown bounds the names on a line of text. JSON has them all.
const namesShown = 5

// Group is the nodes of which one thing is true. Text is the first node's.
type Group struct {
	Text  string   `json:"text"`
	Nodes []string `json:"nodes"`
}

// folder gathers the nodes that share a key, and keeps the first one's value.
type folder[T any] struct {
	folds []*fold[T]
	byKey map[string]*fold[T]
}

type fold[T any] struct {
	first T
	nodes []string
}

func (f *folder[T]) add(key, node string, value T) {
	into := f.byKey[key]
	if into == nil {
		if f.byKey == nil {
			f.byKey = map[string]*fold[T]{}
		}
		into = &fold[T]{first: value}
		f.byKey[key], f.folds = into, append(f.folds, into)
	}
	if last := len(into.nodes) - 1; last < 0 || into.nodes[last] != node {
		into.nodes = append(into.nodes, node)
	}
}

// numbered finds the words that differ from node to node: addresses, counts, times and links.
var numbered = regexp.MustCompile(`[\w.:/-]*\d[\w.:/-]*`)

// likeness is the same for texts that say the same of different nodes.
func likeness(n *node, text string) string {
	if n.proxy != nil {
		text = strings.ReplaceAll(text, n.proxy.Metadata.Name, "0")
	}
	return numbered.ReplaceAllString(strings.ReplaceAll(text, n.name(), "0"), "0")
}

func foldText(into *folder[string], n *node, text string) {
	into.add(likeness(n, text), n.name(), text)
}

// groups lists the largest first.
func groups(f *folder[string]) []Group {
	list := []Group{}
	for _, fold := range f.folds {
		list = append(list, Group{fold.first, fold.nodes})
	}
	slices.SortStableFunc(list, func(a, b Group) int { return cmp.Compare(len(b.Nodes), len(a.Nodes)) })
	return list
}

func countNodes(groups []Group) (count int) {
	for _, group := range groups {
		count += len(group.Nodes)
	}
	return count
}

func groupLines(groups []Group) (lines []string) {
	for _, group := range groups {
		lines = append(lines, group.Text+" ("+nodeList(group.Nodes)+")")
	}
	return lines
}

func nodeList(names []string) string {
	return report.Count(len(names), "node") + ": " + brief(names, namesShown)
}

func brief(names []string, shown int) string {
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
