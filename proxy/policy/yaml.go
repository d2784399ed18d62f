package policy

import (
	"bytes"
	"errors"
	"io"
	"runtime/debug"
	"strings"
	"sync"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// These limits on a policy file keep its loading within 128 MiB. maxFileSize is also the most that
// a ConfigMap holds.
const (
	maxFileSize = 1 << 20
	maxDepth    = 32
	maxValues   = 250_000
	// maxExpanded bounds the size of a file with its aliases expanded.
	maxExpanded = 8 * maxFileSize
	// maxTagLine bounds a %TAG directive, whose prefix the parser copies into every tag.
	maxTagLine = 64
)

// readDocument returns the root of the file's one YAML document. It returns the zero
// field after recording a problem, and also for an empty file.
func (r *fileReader) readDocument(data []byte, maxSize int) (root field) {
	if len(data) > maxSize {
		r.add(1, "the file is larger than the limit of %d MiB; shorten it, for example with wildcards", maxSize>>20)
		return field{}
	}
	text, ok := r.decodeText(data)
	if !ok {
		return field{}
	}
	// A document in braces gets a --- before it. The document then cannot be a key, so the parser need
	// not queue all of it.
	if rest := strings.TrimLeft(text, " \n"); strings.HasPrefix(rest, "{") {
		text = strings.Repeat("\n", strings.Count(text, "\n")-strings.Count(rest, "\n")) + "--- " + rest
	}
	r.lines, r.textSize = strings.Split(text, "\n"), len(data)
	input := &meter{text: text, heldNodes: r.heldNodes}
	loader, err := input.newLoader()
	for err == nil {
		var document yaml.Node
		switch err = loader.Load(&document); {
		case err != nil, len(document.Content) == 0 || isNull(document.Content[0]):
			// A stray --- makes an empty document, which is ignored.
		case root.isSet():
			r.add(document.Line, "a second document starts here; the file must be one document, so join the two")
			return field{}
		default:
			root = field{"the file", document.Content[0].Line, document.Content[0]}
		}
	}
	switch {
	case input.exceeded:
		r.add(1+strings.Count(text[:input.offset], "\n"), "the file passes the limit of about %d values, or of 30000 in one [...] or {...}; use wildcards, or a list with \"- \"", maxValues)
	case !errors.Is(err, io.EOF):
		r.addSyntax(err)
	case root.isSet() && r.withinLimits(root.value):
		r.heldNodes += r.size.values
		return root
	}
	return field{}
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
		case !utf8.ValidString(line) || strings.ContainsFunc(line, isControl):
			r.add(number, "this line is not UTF-8, or has a control character; save the file as plain UTF-8 text")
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

// addSyntax records an error of the YAML parser, with advice on the usual causes.
func (r *fileReader) addSyntax(err error) {
	const advice = `line up the keys of one item, indent with spaces and not tabs, close every bracket, and put quotes around a value that has *, ! or ${`
	switch syntax, ok := errors.AsType[*yaml.LoadError](err); {
	case !ok:
		r.add(1, "this is not valid YAML: %v", err)
	case strings.Contains(syntax.Message, "max depth"):
		r.add(syntax.Mark.Line, "values are nested deeper than the limit of %d levels", maxDepth)
	case syntax.ContextMark.Line > 0 && syntax.ContextMark.Line != syntax.Mark.Line:
		r.add(syntax.Mark.Line, "this is not valid YAML: %s, %s that starts on line %d; %s", syntax.Message, syntax.ContextMsg, r.linesBefore+syntax.ContextMark.Line, advice)
	default:
		r.add(syntax.Mark.Line, "this is not valid YAML: %s; %s", syntax.Message, advice)
	}
}

// withinLimits checks the document's expanded size, which bounds all later work on it.
func (r *fileReader) withinLimits(root *yaml.Node) bool {
	line := r.size.expand(root, 0, maxExpanded)
	if line > 0 {
		r.add(line, "with its aliases expanded, the file passes the limit of %d levels, %d values or 8 MiB", maxDepth, maxValues)
	}
	return line == 0
}

// expandedSize is the size of a document with its aliases expanded.
type expandedSize struct{ values, bytes int }

// expand adds a node and its children to the size. It returns the line at which the size exceeds a
// limit, or else 0. An alias that refers to itself is stopped by the limit on depth.
func (size *expandedSize) expand(node *yaml.Node, depth, maxBytes int) int {
	target := resolveAlias(node)
	size.values++
	size.bytes += len(target.Value)
	if depth > maxDepth || size.values > maxValues || size.bytes > maxBytes {
		return node.Line
	}
	for _, child := range target.Content {
		if line := size.expand(child, depth+1, maxBytes); line > 0 {
			return line
		}
	}
	return 0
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

// startsWithBareTag reports whether a value is written with an unquoted "! " at its start.
func (r *fileReader) startsWithBareTag(node *yaml.Node) bool {
	at := node.Line - 1 - r.linesBefore
	if node.Tag != "!" || at >= len(r.lines) {
		return false
	}
	column := 0
	for offset := range r.lines[at] {
		if column++; column == node.Column {
			return strings.HasPrefix(r.lines[at][offset:], "! ")
		}
	}
	return false
}
