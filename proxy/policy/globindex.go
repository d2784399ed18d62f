package policy

import (
	"slices"
	"sort"
	"strings"
)

// globIndex finds, among many names and patterns, those that may overlap a given one. Two patterns
// overlap only if the fixed text agrees at their starts and at their ends, so the index is sorted by
// that text.
type globIndex struct {
	// Each array has a list for starts and a list for ends. A name is in both lists. A pattern is only
	// in the list where fewer other patterns share its text.
	names, patterns [2]sortedEntries
}

// entry says that the item at a position has a text.
type entry struct {
	text string
	at   int
}

type sortedEntries []entry

func newGlobIndex(globs []entry) (x globIndex) {
	sharing := [2]map[string]int{{"": len(globs)}, {"": len(globs)}}
	for _, glob := range globs {
		if strings.Contains(glob.text, "*") {
			for side, text := range fixedEnds(glob.text) {
				sharing[side][text]++
			}
		}
	}
	for _, glob := range globs {
		ends := fixedEnds(glob.text)
		start, end := entry{ends[0], glob.at}, entry{ends[1], glob.at}
		switch {
		case !strings.Contains(glob.text, "*"):
			x.names[0], x.names[1] = append(x.names[0], start), append(x.names[1], end)
		case sharing[0][start.text] <= sharing[1][end.text]:
			x.patterns[0] = append(x.patterns[0], start)
		default:
			x.patterns[1] = append(x.patterns[1], end)
		}
	}
	for _, list := range []sortedEntries{x.names[0], x.names[1], x.patterns[0], x.patterns[1]} {
		slices.SortFunc(list, func(a, b entry) int { return strings.Compare(a.text, b.text) })
	}
	return x
}

// fixedEnds returns the text before the first *, and the text after the last * backwards.
func fixedEnds(glob string) [2]string {
	start, _, _ := strings.Cut(glob, "*")
	end := []byte(glob[strings.LastIndex(glob, "*")+1:])
	slices.Reverse(end)
	return [2]string{start, string(end)}
}

// hits are runs of entries. They can be counted before any is copied.
type hits struct {
	runs  []sortedEntries
	count int
}

func (h *hits) add(run sortedEntries) {
	if len(run) > 0 {
		h.runs, h.count = append(h.runs, run), h.count+len(run)
	}
}

// positions returns the positions of the hits, in order and without repeats.
func (h hits) positions() []int {
	positions := make([]int, 0, h.count)
	for _, run := range h.runs {
		for _, e := range run {
			positions = append(positions, e.at)
		}
	}
	slices.Sort(positions)
	return slices.Compact(positions)
}

// find returns every entry that overlaps one of the globs, and perhaps some others.
func (x *globIndex) find(globs []string) (found hits) {
	for _, glob := range globs {
		ends := fixedEnds(glob)
		x.patterns[0].addStartsOf(ends[0], &found)
		x.patterns[1].addStartsOf(ends[1], &found)
		if !strings.Contains(glob, "*") {
			found.add(x.names[0].equalTo(glob))
			continue
		}
		found.add(x.patterns[0].startingWith(ends[0]))
		found.add(x.patterns[1].startingWith(ends[1]))
		if byStart, byEnd := x.names[0].startingWith(ends[0]), x.names[1].startingWith(ends[1]); len(byStart) <= len(byEnd) {
			found.add(byStart)
		} else {
			found.add(byEnd)
		}
	}
	return found
}

// below counts the entries that sort before the text.
func (l sortedEntries) below(text string) int {
	return sort.Search(len(l), func(i int) bool { return l[i].text >= text })
}

// The texts are ASCII, so \x00 sorts before any continuation of a text, and \xff after all of them.
func (l sortedEntries) equalTo(text string) sortedEntries {
	return l[l.below(text):l.below(text+"\x00")]
}

func (l sortedEntries) startingWith(text string) sortedEntries {
	return l[l.below(text):l.below(text+"\xff")]
}

// addStartsOf adds the entries with which the text starts, from the longest to the shortest.
func (l sortedEntries) addStartsOf(text string, found *hits) {
	for l = l[:l.below(text+"\x00")]; len(l) > 0; l = l[:l.below(text+"\x00")] {
		last := l[len(l)-1].text
		if strings.HasPrefix(text, last) {
			found.add(l[l.below(last):])
			l = l[:l.below(last)]
		}
		for !strings.HasPrefix(last, text) {
			text = text[:min(len(text)-1, len(last))]
		}
	}
}
