package policy

import (
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"

	"go.yaml.in/yaml/v4"
)

// The limits of a policy file, which keep its loading within 128 MiB. MaxSize is
// also the most that a ConfigMap holds.
const (
	MaxSize   = 1 << 20
	maxDepth  = 32
	maxValues = 250_000
	// maxExpanded bounds the text that aliases may multiply a file into.
	maxExpanded = 8 * MaxSize
	// maxRules is more than fit in maxValues, unless many have no match and so never apply.
	maxRules = 40_000
	// maxTagLine bounds a %TAG directive, whose prefix the parser copies into every tag.
	maxTagLine = 64
	// readAhead is more than the parser reads beyond the token that it is at.
	readAhead = 4096
	// maxParsed bounds what the YAML parser holds, in nodes of about 200 bytes.
	maxParsed = 300_000
	// queuedWeight is the nodes that a value costs while its tokens wait in the parser's queue.
	queuedWeight = 3
)

var (
	errTooManyValues = errors.New("too many values")
	errTooDeep       = errors.New("max depth")
)

// meter feeds text to the YAML parser, and stops before the parser would hold too
// much. The parser has no such limit, so the meter estimates from the punctuation.
//
// A collection in brackets that could turn out to be a key makes the parser queue all
// of its tokens. The meter learns that it has ended from the start of the next one.
type meter struct {
	text   string
	offset int
	// values is at least the number of nodes in text[:offset].
	values int
	// prepaid is how much of the next colon's pair is counted already.
	prepaid int
	// keyless is how many outer levels of the first collection in brackets cannot be keys.
	keyless int
	// started is set once that collection has begun.
	started, queueing bool
	// keyAhead is the offset up to which the parser may be at a bracket that could start a key.
	keyAhead int
	// strays counts, in halves of a value, tokens that may belong to no node. The
	// parser would refuse those, but only after it has queued them.
	strays int
	// queueStart is values when the queue was last empty.
	queueStart, longestQueue int
}

var (
	rulesInBrackets = regexp.MustCompile(`^((#.*|---|version: +["']?[\d.]+["']?| *)\n)*rules: +\[`)
	endsInKey       = regexp.MustCompile(`\s[a-zA-Z]+: $`)
)

// newMeter counts on from the nodes that are held already.
func newMeter(text string, held int) *meter {
	m := &meter{text: text, values: held, queueStart: held}
	if rest := strings.TrimLeft(text, " \n"); strings.HasPrefix(rest, "{") && json.Valid([]byte(rest)) {
		// After --- the document cannot be a key, and nor can its members' values.
		m.text, m.keyless = strings.ReplaceAll(text[:len(text)-len(rest)], " ", "")+"--- "+rest, 2
	} else if rulesInBrackets.MatchString(text) {
		m.keyless = 1
	}
	return m
}

func (m *meter) Read(buffer []byte) (int, error) {
	n := copy(buffer, m.text[m.offset:])
	if n == 0 {
		return 0, io.EOF
	}
	for range n {
		m.count()
		m.offset++
	}
	if !m.queueing {
		m.queueStart = m.values
	}
	if m.longestQueue = max(m.longestQueue, m.values-m.queueStart+m.strays/2); m.exceeded() {
		return 0, errTooManyValues
	}
	return n, nil
}

func (m *meter) count() {
	const blank = " \t\n"
	// is reports whether the byte at a distance is in the set, or outside the text.
	is := func(distance int, set string) bool {
		i := m.offset + distance
		return i < 0 || i >= len(m.text) || strings.IndexByte(set, m.text[i]) >= 0
	}
	c := m.text[m.offset]
	if (c == '[' || c == '{') && !endsInKey.MatchString(m.text[max(m.offset-24, 0):m.offset]) {
		m.keyAhead = m.offset + readAhead
	}
	switch {
	case c == '{':
		m.values, m.prepaid = m.values+2, 2
	case c == ',':
		m.values, m.prepaid = m.values+2, 1
	case c == '[':
		m.values, m.prepaid = m.values+1, 0
	case c == ']', c == '}':
		m.prepaid = 0
	case c == ':' && (is(1, blank+",[]{}") || is(-1, blank+`,[]{}"'`)):
		m.values, m.prepaid = m.values+2-m.prepaid, 0
	case c == '?' && is(1, blank), c == '#' && is(-1, blank):
		m.values += 2
	case c == '-' && is(1, blank), c == '&', c == '*' && !is(1, `"'`):
		m.values++
	case c == '"', c == '\'':
		m.strays++
	case c == '!', c == '*', (c == '%' || c == '.') && is(-1, "\n"):
		m.strays += 2
	}
}

func (m *meter) exceeded() bool { return m.values+queuedWeight*m.longestQueue > maxParsed }

func (m *meter) line() int { return 1 + strings.Count(m.text[:m.offset], "\n") }

// CheckDepth is called by the parser at the start of each collection.
func (m *meter) CheckDepth(depth int, in *yaml.DepthContext) error {
	flow := in.Kind == yaml.DepthKindFlow
	if flow && depth == 1 {
		if m.started {
			m.keyless = 0
		}
		m.started = true
	}
	if !flow || depth <= m.keyless+1 {
		m.queueStart, m.strays = m.values, 0
	}
	m.queueing = flow && (depth > 1 || m.offset < m.keyAhead)
	if depth > maxDepth+1 {
		return errTooDeep
	}
	return nil
}

// CheckAlias has nothing to do: the parser is asked for nodes, and expands no alias.
func (*meter) CheckAlias(int, int) error { return nil }

// expansion is how much of a document has been seen, aliases followed.
type expansion struct{ values, text int }

// expand adds a node to what has been seen. It returns the line at which that
// passes the limit, or else 0. An alias of itself ends at the limit on depth.
func (seen *expansion) expand(node *yaml.Node, depth int, limit expansion) (line int, tooDeep bool) {
	line, node = node.Line, follow(node)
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

// withinLimits bounds all later work on the document.
func (r *report) withinLimits(root *yaml.Node) bool {
	line, tooDeep := r.size.expand(root, 0, expansion{maxValues, maxExpanded})
	if tooDeep {
		r.addTooDeep(line)
	} else if line > 0 {
		r.add(line, "with its aliases expanded, the file passes the limit of %d values or 8 MiB", maxValues)
	}
	return line == 0
}

// ruleWithinLimits bounds a rule, which is hashed in one piece at many times its size.
func (r *report) ruleWithinLimits(item field) bool {
	line, _ := new(expansion).expand(item.value, 0, expansion{maxValues, 2 * MaxSize})
	if line > 0 {
		r.add(item.line, "with its aliases expanded, this rule passes the limit of 2 MiB; split it, or use wildcards")
	}
	return line == 0
}

func (r *report) addTooDeep(line int) {
	r.add(line, "values are nested deeper than the limit of %d levels", maxDepth)
}

// largeLoad is held while a large file is parsed.
var largeLoad sync.Mutex

// collectEagerly keeps garbage from doubling the heap while text of this size is
// parsed. Call done once the nodes are out of reach.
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
