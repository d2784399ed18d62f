package policy

import (
	"context"
	"fmt"
	"io"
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
