package policy

import (
	"context"
	"fmt"
	"io"
	"os"

	"go.yaml.in/yaml/v4"
)

// MainKey is the entry of a ConfigMap that holds the policy.
const MainKey = "policy.yaml"

// Load reads a policy file and the files that it includes. It waits briefly for a
// file that is being written.
func Load(path string) (*Policy, error) {
	return (&folder{main: path}).load(context.Background())
}

// Read reads a policy from a stream, stopping at the limit on size.
func Read(name string, stream io.Reader) (*Policy, error) {
	data, err := io.ReadAll(io.LimitReader(stream, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("reading the policy: %w", err)
	}
	return Parse(name, data)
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
	// root parses the file. It returns nil after recording a problem.
	root func(*fileReader) *yaml.Node
}

// textFile is a file's content, or why it could not be read.
func textFile(name string, data []byte, err error) policyFile {
	return policyFile{name, len(data), func(r *fileReader) *yaml.Node {
		if err != nil {
			r.add(1, "the file cannot be read: %v", err)
			return nil
		}
		return r.readPolicyYAML(data)
	}}
}

// assemble makes a policy from its main file and the files that open returns. A problem in
// the main file is an error. A problem in an included file breaks only that file.
func assemble(main policyFile, open func(name string) policyFile) (*Policy, error) {
	r := newFileReader(main.name)
	rules := r.parseFile(main)
	if err := r.err(); err != nil {
		return nil, err
	}
	loadIncludes(rules, r.share(rules), open)
	return newPolicy(main.name, rules), nil
}
