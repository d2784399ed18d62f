// This file keeps text from pods and their authors text, wherever it
// is shown: it cannot move a terminal's cursor or forge a line.

package report

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// EscapeLine escapes whatever is not a visible character or a space.
func EscapeLine(text string) string { return escape(text, "") }

// EscapeLines is EscapeLine for text of our own layout: it keeps newlines and tabs.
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
