package report

import "testing"

func TestTextCannotMoveTheCursorOrForgeALine(t *testing.T) {
	hostile := "a\x1b[2J\r\n\tb\u202e\u009b é'"
	if got, want := EscapeLine(hostile), `a\x1b[2J\r\n\tb\u202e\u009b é'`; got != want {
		t.Errorf("EscapeLine = %q, want %q", got, want)
	}
	if got, want := EscapeLines(hostile), `a\x1b[2J\r`+"\n\t"+`b\u202e\u009b é'`; got != want {
		t.Errorf("EscapeLines = %q, want %q", got, want)
	}
}

func TestCutKeepsCharactersWhole(t *testing.T) {
	for limit, want := range map[int]string{2: "a...", 3: "aé...", 4: "aéb"} {
		if got := Truncate("aéb", limit); got != want {
			t.Errorf("Truncate(%d) = %q, want %q", limit, got, want)
		}
	}
}
