package policy

import (
	"errors"
	"io"
	"reflect"
	"runtime/debug"
	"strings"
	"sync"

	"go.yaml.in/yaml/v4"
	"go.yaml.in/yaml/v4/plugin/loaderlimits"
)

// The limits of a policy file, which keep its loading within 128 MiB. maxFileSize is
// also the most that a ConfigMap holds.
const (
	maxFileSize = 1 << 20
	maxDepth    = 32
	maxValues   = 250_000
	// maxExpanded bounds the text that aliases may multiply a file into.
	maxExpanded = 8 * maxFileSize
	// maxRules is more than fit in maxValues, except for rules with no match, of which only
	// the first can apply.
	maxRules = 40_000
	// maxSelectorTerms bounds the label selectors of a file. To YAML a selector is one
	// value, but each of its terms takes as much memory as a value does.
	maxSelectorTerms = 150_000
	// maxTagLine bounds a %TAG directive, whose prefix the parser copies into every tag.
	maxTagLine = 64
	// maxParserBytes bounds what the YAML parser holds.
	maxParserBytes = 60_000_000
)

// These are the bytes that the YAML parser takes for each thing that it holds. Tokens
// and comments are in slices, which briefly exist twice while they grow.
const (
	nodeBytes    = 200
	tokenBytes   = 340
	commentBytes = 480
)

var errTooManyValues = errors.New("too many values")

// meter feeds text to the YAML parser, and stops before the parser holds too much. The
// parser has no such limit, and a hostile file of 1 MiB can make it take several times our 128 MiB.
type meter struct {
	text   string
	offset int
	// parser is the library's own state, of which the meter reads three counts. No public
	// API shows them. If a later version renames one, every test of this package fails.
	parser reflect.Value
	// heldNodes are those of other files that are still in memory.
	heldNodes int
	// announced is the most nodes that the punctuation of text[:offset] can stand for.
	announced int
	// counted is how many nodes of the next "key: value" pair are in announced already.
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
	// A token makes at most two nodes. That is the closer bound where the punctuation is
	// inside a long string, as when chart values hold a policy as text.
	nodes := m.heldNodes + min(m.announced, 2*int(m.parser.FieldByName("tokens_parsed").Int())+2*queue)
	if m.exceeded = nodes*nodeBytes+queue*tokenBytes+comments*commentBytes > maxParserBytes; m.exceeded {
		return 0, errTooManyValues
	}
	return n, nil
}

// countNodes adds the nodes that the byte at the offset can start. It may count too many.
func (m *meter) countNodes() {
	const blank = " \t\n"
	// is reports whether the byte at a distance is in the set, or outside the text.
	is := func(distance int, set string) bool {
		i := m.offset + distance
		return i < 0 || i >= len(m.text) || strings.IndexByte(set, m.text[i]) >= 0
	}
	switch c := m.text[m.offset]; {
	case c == '{':
		m.announced, m.counted = m.announced+2, 2
	case c == ',':
		m.announced, m.counted = m.announced+2, 1
	case c == '[':
		m.announced, m.counted = m.announced+1, 0
	case c == ']', c == '}':
		m.counted = 0
	case c == ':' && (is(1, blank+",[]{}") || is(-1, blank+`,[]{}"'`)):
		m.announced, m.counted = m.announced+2-m.counted, 0
	case c == '?' && is(1, blank):
		m.announced += 2
	case c == '-' && is(1, blank), c == '&', c == '*' && !is(1, `"'`), c == '!' && is(-1, blank+",[{"):
		m.announced++
	}
}

func (m *meter) line() int { return 1 + strings.Count(m.text[:m.offset], "\n") }

// expansion is the size of a document with its aliases expanded.
type expansion struct{ values, text int }

// expand adds a node and its children to the size. It returns the line at which the size
// passes the limit, or else 0. An alias of itself ends at the limit on depth.
func (seen *expansion) expand(node *yaml.Node, depth int, limit expansion) (line int, tooDeep bool) {
	line, node = node.Line, resolveAlias(node)
	seen.values++
	seen.text += len(node.Value)
	if depth > maxDepth || seen.values > limit.values || seen.text > limit.text {
		return line, depth > maxDepth
	}
	for _, child := range node.Content {
		if line, tooDeep = seen.expand(child, depth+1, limit); line > 0 {
			return line, tooDeep
		}
	}
	return 0, false
}

// withinLimits checks the document's expanded size, which bounds all later work on it.
func (r *fileReader) withinLimits(root *yaml.Node) bool {
	line, tooDeep := r.size.expand(root, 0, expansion{maxValues, maxExpanded})
	if tooDeep {
		r.addTooDeep(line)
	} else if line > 0 {
		r.add(line, "with its aliases expanded, the file passes the limit of %d values or 8 MiB", maxValues)
	}
	return line == 0
}

// ruleWithinLimits checks one rule's expanded size. Hashing a rule takes many times its
// size in memory.
func (r *fileReader) ruleWithinLimits(item field) bool {
	line, _ := new(expansion).expand(item.value, 0, expansion{maxValues, 2 * maxFileSize})
	if line > 0 {
		r.add(item.line, "with its aliases expanded, this rule passes the limit of 2 MiB; split it, or use wildcards")
	}
	return line == 0
}

func (r *fileReader) addTooDeep(line int) {
	r.add(line, "values are nested deeper than the limit of %d levels", maxDepth)
}

// largeLoad is held while a large file is parsed.
var largeLoad sync.Mutex

// collectEagerly makes the collector run often while a large file is parsed, so that
// garbage does not double the heap. Call done once the file's nodes are no longer
// referenced.
func collectEagerly(size int) (done func()) {
	if size < 32<<10 {
		return func() {}
	}
	largeLoad.Lock()
	percent := debug.SetGCPercent(15)
	return func() {
		debug.SetGCPercent(percent)
		debug.FreeOSMemory()
		largeLoad.Unlock()
	}
}
