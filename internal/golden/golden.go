// Package golden compares what a test got with a file in the repository. Run
// the test with UPDATE_GOLDEN=1 to write the file instead.
package golden

import (
	"os"
	"slices"
	"strings"
	"testing"
)

// File checks that a file holds exactly this text.
func File(t *testing.T, path, got string) {
	t.Helper()
	if os.Getenv("UPDATE_GOLDEN") != "" {
		if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	want := read(t, path)
	if got == want {
		return
	}
	gotLines, wantLines := strings.Split(got, "\n"), strings.Split(want, "\n")
	t.Errorf("%s is out of date. If no user depends on what has gone, run the test with UPDATE_GOLDEN=1.\ngone:\n%s\nnew:\n%s",
		path, without(wantLines, gotLines), without(gotLines, wantLines))
}

// Lines is File for lines whose order does not matter. They keep their order in
// the file, so that its history shows only what came and went.
func Lines(t *testing.T, path, got string) {
	t.Helper()
	before, lines := slices.Collect(strings.Lines(read(t, path))), slices.Collect(strings.Lines(got))
	places, place := map[string]int{}, 0
	for _, line := range lines {
		if index := slices.Index(before, line); index >= 0 {
			place = index
		}
		places[line] = place
	}
	slices.SortStableFunc(lines, func(a, b string) int { return places[a] - places[b] })
	File(t, path, strings.Join(lines, ""))
}

// Section checks the part of a page that follows the line "<!-- generated -->".
func Section(t *testing.T, path, got string) {
	t.Helper()
	const mark = "<!-- generated -->\n"
	written, _, _ := strings.Cut(read(t, path), mark)
	File(t, path, written+mark+got)
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func without(lines, others []string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) }), "\n")
}
