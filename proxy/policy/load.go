package policy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
)

// MainKey is the entry of a ConfigMap that holds the policy.
const MainKey = "policy.yaml"

// Load reads a policy file and the files that it includes. It waits briefly for a
// file that is being written.
func Load(path string) (*Policy, error) {
	return (&folder{main: path}).load(context.Background())
}

// Open is like Load, but reads stdin if the path is "-".
func Open(path string, stdin io.Reader) (*Policy, error) {
	if path != "-" {
		return Load(path)
	}
	data, err := readAtMost(path, stdin, maxFileSize+1)
	if err != nil {
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	return Parse("stdin", data)
}

// Parse reads a policy that has no files beside it. The name stands for the file in
// messages. The error is of type Problems.
func Parse(name string, data []byte) (*Policy, error) {
	return assemble(textFile(name, data, nil), func(included string) policyFile {
		return textFile(included, nil, fmt.Errorf("%s is in no folder; give the policy as a file", name))
	})
}

// FromConfigMap reads the policy in a ConfigMap's data, with the keys that it includes.
// The name stands for the ConfigMap in messages.
func FromConfigMap(name string, data map[string][]byte) (*Policy, error) {
	if _, found := data[MainKey]; !found {
		return nil, fmt.Errorf("the ConfigMap %s has no key %s; put the policy under that key", name, MainKey)
	}
	return assemble(textFile(name, data[MainKey], nil), func(key string) policyFile {
		if text, found := data[key]; found {
			return textFile(key, text, nil)
		}
		return textFile(key, nil, fmt.Errorf("the ConfigMap %s has no such key", name))
	})
}

// readAtMost reads up to limit bytes of a file, or of stdin if the path is "-".
func readAtMost(path string, stdin io.Reader, limit int) ([]byte, error) {
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		stdin = file
	}
	return io.ReadAll(io.LimitReader(stdin, int64(limit)))
}

// policyFile is the main file of a policy, or an included file.
type policyFile struct {
	name string
	size int
	// root parses the file. It returns the zero field after recording a problem.
	root func(*fileReader) field
}

// textFile makes a policyFile from a file's content, or from the error of reading it.
func textFile(name string, data []byte, err error) policyFile {
	return policyFile{name, len(data), func(r *fileReader) field {
		if err != nil {
			r.add(1, "the file cannot be read: %v", err)
			return field{}
		}
		return r.readDocument(data, maxFileSize)
	}}
}

// assemble makes a policy from its main file and the files that open returns. A problem in
// the main file is an error. A problem in an included file breaks only that file.
func assemble(main policyFile, open func(name string) policyFile) (*Policy, error) {
	r := &fileReader{file: main.name}
	rules := r.parseFile(main)
	if err := r.err(); err != nil {
		return nil, err
	}
	// The files share the limits. If together they exceed them, the largest included file counts as
	// broken, so that no team can crowd out another.
	var includes []*Rule
	total, shares := r.share(rules), map[*Rule]int{}
	for _, include := range rules {
		if include.Include == "" {
			continue
		}
		shares[include] = include.loadIncluded(open(include.Include), rules)
		includes, total = append(includes, include), total+shares[include]
		for total > maxValues {
			largest := slices.MaxFunc(includes, func(a, b *Rule) int { return shares[a] - shares[b] })
			total, shares[largest] = total-shares[largest], 0
			largest.setBroken(Problems{{File: largest.file, Line: largest.line, Cause: fmt.Sprintf(
				"together the policy's files pass the limit of %d values, %d rules or 8 MiB, and %s is the largest that is included", maxValues, maxRules, largest.Include)}})
		}
	}
	return newPolicy(rules), nil
}

// share returns the largest fraction that the file uses of any limit, on a scale from 0 to
// maxValues.
func (r *fileReader) share(rules []*Rule) int {
	return min(max(r.size.values, r.size.bytes/(maxExpanded/maxValues), len(rules)*(maxValues/1000)/(maxRules/1000)), maxValues)
}

// loadIncluded reads the file of an include, and returns the file's share of the limits.
func (r *Rule) loadIncluded(from policyFile, mainRules []*Rule) int {
	reader := &fileReader{file: from.name, include: r, mainRules: mainRules}
	rules := reader.parseFile(from)
	if len(reader.problems) > 0 {
		r.setBroken(reader.firstProblems())
		return 0
	}
	for _, rule := range rules {
		rule.Name = r.Include + "/" + rule.Name
		reader.checkWithinCap(rule)
	}
	r.includedRules, r.includedProblems = rules, reader.firstProblems()
	return reader.share(rules)
}

// firstProblems returns only a few problems, since they stay in memory for every included
// file.
func (r *fileReader) firstProblems() Problems {
	const kept = 10
	problems := r.sorted()
	if len(problems) > kept {
		problems[kept].Cause = "there are more problems from here on"
	}
	return slices.Clone(problems[:min(len(problems), kept+1)])
}

func (r *Rule) setBroken(problems Problems) {
	r.includedRules, r.includedProblems = nil, problems
	r.refusal = providers.Refuse(providers.ReasonDenied, http.StatusForbidden, "the policy for this namespace, %s, cannot be used: %s", r.Include, problems[0]).
		WithFix("correct that file; imds-proxy check lists its problems")
}
