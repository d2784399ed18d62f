package report

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// EscapeLine escapes whatever is not a visible character or a space, so that text from
// a pod or its author cannot move a terminal's cursor or forge a line.
func EscapeLine(text string) string { return escape(text, "") }

// EscapeLines is EscapeLine for text that the program has laid out itself. It keeps newlines and tabs.
func EscapeLines(text string) string { return escape(text, "\n\t") }

// Truncate shortens text to limit bytes, at a whole character, and marks the cut.
func Truncate(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	for limit > 0 && !utf8.RuneStart(text[limit]) {
		limit--
	}
	return text[:limit] + "..."
}

func escape(text, keep string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) || strings.ContainsRune(keep, r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}
