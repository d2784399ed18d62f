package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"k8s.io/apimachinery/pkg/labels"
)

const (
	// maxProblemsShown keeps the error for a wholly wrong file fit for a log line.
	maxProblemsShown = 50
	// maxProblems bounds the memory that such a file takes.
	maxProblems = 1000
)

// Problem is one thing wrong with a policy file.
type Problem struct {
	File string `json:"file"`
	// Line counts from 1.
	Line  int    `json:"line"`
	Cause string `json:"cause"`
}

func (f Problem) String() string {
	return fmt.Sprintf("%s:%d: %s", f.File, f.Line, f.Cause)
}

// Problems is the error for an invalid policy: all that is wrong, in file order.
type Problems []Problem

func (problems Problems) Error() string {
	var lines []string
	for _, problem := range problems[:min(len(problems), maxProblemsShown)] {
		lines = append(lines, problem.String())
	}
	if more := len(problems) - maxProblemsShown; more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(lines, "\n")
}

// report collects the problems of one file.
type fileReader struct {
	file     string
	problems Problems
	// lines is the file's text, once it has been decoded.
	lines     []string
	size      expansion
	selectors map[string]labels.Requirements
	// held counts the YAML nodes that are in memory, of this file and of those that hold it.
	heldNodes int
	// throughHelm is set if Helm reads and rewrites the values before the proxy does.
	throughHelm bool
	// include and including, the main file's rules, are set while an included file is read.
	include   *Rule
	mainRules []*Rule
}

func (r *fileReader) add(line int, format string, args ...any) {
	if len(r.problems) == maxProblems {
		format, args = "there are more than %d of these messages, and the rest are left out", []any{maxProblems}
	}
	if !r.full() {
		r.problems = append(r.problems, Problem{File: r.file, Line: max(line, 1), Cause: fmt.Sprintf(format, args...)})
	}
}

func (r *fileReader) full() bool { return len(r.problems) > maxProblems }

func (r *fileReader) err() error {
	if len(r.problems) == 0 {
		return nil
	}
	return r.sorted()
}

func (r *fileReader) sorted() Problems {
	slices.SortStableFunc(r.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	r.problems = slices.Compact(r.problems) // an alias repeats its anchor's problems
	return r.problems
}

// quote makes untrusted text safe and short enough for a message.
func quote(text string) string {
	const longest = 200
	if len(text) > longest {
		return strconv.QuoteToASCII(text[:longest]) + "..."
	}
	return strconv.QuoteToASCII(text)
}

// quoteValue is quote, but withholds an external id, which some keep secret.
func quoteValue(key, value string) string {
	if key == "externalId" || key == AnnotationExternalID {
		return "the value"
	}
	return quote(value)
}

var separators = strings.NewReplacer("-", "", "_", "", " ", "")

// nearest returns the valid word that a misspelt one probably stands for.
func nearest(word string, valid []string) (string, bool) {
	if len(word) > 100 {
		return "", false
	}
	word = separators.Replace(strings.ToLower(word))
	best, bestDistance := "", len(word)/3+2
	for _, candidate := range valid {
		folded := separators.Replace(strings.ToLower(candidate))
		distance := levenshtein.ComputeDistance(word, folded)
		if len(word) >= 4 && (strings.Contains(folded, word) || strings.HasPrefix(word, folded)) {
			distance = min(distance, 2)
		}
		if distance < bestDistance {
			best, bestDistance = candidate, distance
		}
	}
	return best, best != ""
}

// suggest ends a message about a word that is not among the valid ones.
func suggest(word string, valid []string) string {
	if near, ok := nearest(word, valid); ok {
		return fmt.Sprintf("did you mean %q?", near)
	}
	return "use one of " + strings.Join(valid, ", ")
}
