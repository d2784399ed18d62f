package policy

import (
	"errors"
	"io"
	"reflect"
	"runtime/debug"
	"strings"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
)

// maxParserBytes bounds the memory of the YAML parser. The other constants are the bytes that it
// takes for each item. Tokens and comments are in slices, which exist twice while they grow.
const (
	maxParserBytes = 60_000_000
	nodeBytes      = 200
	tokenBytes     = 340
	commentBytes   = 480
)

// meter feeds text to the YAML parser, and stops before the parser holds too much memory.
//
// The library limits only depth and aliases, and a hostile file of 1 MiB can make it take several
// times the proxy's 128 MiB. A limit on the text would refuse good files too. The parser streams a
// long list after "rules:", but it queues every token of the same list after "- ", where the list
// could turn out to be a key. So the meter reads the size of that queue.
type meter struct {
	text   string
	offset int
	// parser is the library's private state, of which the meter only reads three counts.
	// If a new version of the library renames a count, this package's tests panic.
	parser reflect.Value
	// heldNodes are the nodes of other files that are still in memory.
	heldNodes int
	// maxNodes is an upper bound on the nodes in text[:offset], estimated from its punctuation.
	maxNodes int
	// counted is how many nodes of the next "key: value" pair are in maxNodes already.
	counted int
	// collectedAt is the capacity of the parser's slices at the last forced collection.
	collectedAt int
	exceeded    bool
}

// newLoader returns a YAML loader that reads through the meter.
func (m *meter) newLoader() (*yaml.Loader, error) {
	loader, err := yaml.NewLoader(m, yaml.WithV3Defaults(), yaml.WithPlugin(loaderlimits.New(loaderlimits.DepthValue(maxDepth+1))))
	if err == nil {
		m.parser = reflect.ValueOf(loader).Elem().FieldByName("loader").Elem().FieldByName("composer").Elem().FieldByName("Parser")
	}
	return loader, err
}

func (m *meter) Read(buffer []byte) (int, error) {
	n := copy(buffer, m.text[m.offset:])
	if n == 0 {
		return 0, io.EOF
	}
	for range n {
		m.countNodes()
		m.offset++
	}
	// The parser queues every token of a [...] or {...} that could turn out to be a key.
	queue, comments := m.parser.FieldByName("tokens").Cap(), m.parser.FieldByName("comments").Cap()
	if size := queue + comments; size > m.collectedAt+10_000 {
		// Under load the collector lags, and the slices' outgrown arrays would pile up.
		debug.FreeOSMemory()
		m.collectedAt = size
	}
	// A token makes at most two nodes. That bound is tighter than maxNodes where the punctuation is
	// inside a long string, as when chart values hold a policy as text.
	nodes := m.heldNodes + min(m.maxNodes, 2*int(m.parser.FieldByName("tokens_parsed").Int())+2*queue)
	if m.exceeded = nodes*nodeBytes+queue*tokenBytes+comments*commentBytes > maxParserBytes; m.exceeded {
		return 0, errors.New("too many values")
	}
	return n, nil
}

// countNodes adds the nodes that the byte at the offset can start. It may count too many.
func (m *meter) countNodes() {
	const blank = " \t\n"
	// is reports whether the byte at a distance from the offset is in the set. It is also true outside
	// the text.
	is := func(distance int, set string) bool {
		i := m.offset + distance
		return i < 0 || i >= len(m.text) || strings.IndexByte(set, m.text[i]) >= 0
	}
	switch c := m.text[m.offset]; {
	case c == '{':
		m.maxNodes, m.counted = m.maxNodes+2, 2
	case c == ',':
		m.maxNodes, m.counted = m.maxNodes+2, 1
	case c == '[':
		m.maxNodes, m.counted = m.maxNodes+1, 0
	case c == ']', c == '}':
		m.counted = 0
	case c == ':' && (is(1, blank+",[]{}") || is(-1, blank+`,[]{}"'`)):
		m.maxNodes, m.counted = m.maxNodes+2-m.counted, 0
	case c == '?' && is(1, blank):
		m.maxNodes += 2
	case c == '-' && is(1, blank), c == '&', c == '*' && !is(1, `"'`), c == '!' && is(-1, blank+",[{"):
		m.maxNodes++
	}
}
