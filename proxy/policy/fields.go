package policy

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"k8s.io/apimachinery/pkg/labels"
)

// fileReader turns one YAML file into rules, tests or chart values. Its methods record
// a problem and carry on, so that the user sees all problems at once.
type fileReader struct {
	problemList
	// lines is the file's text, once it has been decoded.
	lines []string
	// size is that of the document with its aliases expanded.
	size expansion
	// selectors caches parsed label selectors by their text, and termCount adds up their terms.
	selectors map[string]labels.Requirements
	termCount int
	// heldNodes counts the YAML nodes in memory, with those of chart values read earlier.
	heldNodes int
	// throughHelm is set if Helm reads and rewrites the values before the proxy does.
	throughHelm bool
	// include and mainRules are set only for an included file. They are the entry that
	// includes it, and all the rules of the main file.
	include   *Rule
	mainRules []*Rule
}

func newFileReader(file string) *fileReader {
	return &fileReader{problemList: problemList{file: file}, selectors: map[string]labels.Requirements{}}
}

// section is a kind of mapping in the file, with the keys that it may have.
type section struct {
	name string
	keys []string
}

// field is a key with its value. The zero field is a key that is missing, for which every
// method of fileReader returns a zero value.
type field struct {
	key   string
	line  int
	value *yaml.Node
}

func (f field) isSet() bool { return f.value != nil }

func resolveAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

func describe(node *yaml.Node) string {
	switch {
	case node.Kind == yaml.MappingNode:
		return "keys and values"
	case node.Kind == yaml.SequenceNode:
		return "a list"
	case isNull(node):
		return "nothing"
	}
	return quote(node.Value)
}

// fields reads a mapping. It returns nil if the value is something else.
func (r *fileReader) fields(f field, in section) map[string]field {
	if f.value.Kind != yaml.MappingNode {
		r.add(f.line, "%s needs keys and values (%s), but has %s", in.name, strings.Join(in.keys, ", "), describe(f.value))
		return nil
	}
	fields := map[string]field{}
	for _, entry := range r.entries(f.value) {
		if slices.Contains(in.keys, entry.key) {
			fields[entry.key] = entry
			continue
		}
		if r.full() {
			break
		}
		r.add(entry.line, "unknown key %s in %s; %s", quote(entry.key), in.name, in.hint(entry.key))
	}
	return fields
}

// entries lists a mapping's own keys, then those that << merges into it.
func (r *fileReader) entries(mapping *yaml.Node) []field {
	var entries, merged []field
	lines := map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		entry := field{key: resolveAlias(pair[0]).Value, line: pair[0].Line, value: resolveAlias(pair[1])}
		if first, repeated := lines[entry.key]; repeated {
			r.add(entry.line, "key %s is repeated (first on line %d); keep one, or start a new list item with \"- \"", quote(entry.key), first)
			continue
		}
		lines[entry.key] = entry.line
		if entry.key != "<<" {
			r.checkAfterHelm(field{"a key", entry.line, resolveAlias(pair[0])}, asTyped)
			entries = append(entries, entry)
			continue
		}
		for _, item := range items(entry) {
			if item.value.Kind != yaml.MappingNode {
				r.add(item.line, "<< merges keys and values, but has %s", describe(item.value))
				continue
			}
			for _, one := range r.entries(item.value) {
				if _, earlier := lines[one.key]; earlier && r.throughHelm {
					r.add(entry.line, "Helm would let << replace the key %s before it; put << first", quote(one.key))
				}
				merged = append(merged, one)
			}
		}
	}
	for _, entry := range merged {
		if _, overridden := lines[entry.key]; !overridden {
			lines[entry.key] = entry.line
			entries = append(entries, entry)
		}
	}
	return entries
}

// hasKey reports whether a mapping has the key. It records no problems, since fields does
// that later.
func hasKey(f field, key string) bool {
	return f.value.Kind == yaml.MappingNode && slices.ContainsFunc(new(fileReader).entries(f.value), func(entry field) bool { return entry.key == key })
}

// hint says what an unknown key may have been meant as.
func (s section) hint(key string) string {
	var rightSections []string
	isPolicySection := slices.ContainsFunc(sections(), func(other section) bool { return other.name == s.name })
	for _, other := range sections() {
		if isPolicySection && slices.Contains(other.keys, key) {
			rightSections = append(rightSections, other.name)
		}
	}
	switch {
	case s.name == includeSection.name && len(rightSections) > 0:
		return "an include has only " + strings.Join(s.keys, ", ")
	case len(rightSections) > 0:
		return "it belongs in " + strings.Join(rightSections, " or ") + ", so check its indentation"
	case strings.Contains(key, ":"):
		return "a colon needs a space after it"
	case s.name == topSection.name && (key == "apiVersion" || key == "kind" || key == "policy"):
		return "give the policy alone, not a manifest that holds it; check reads a chart's values with --values"
	}
	return suggest(key, s.keys)
}

// items reads a list, or a single value as a list of one.
func items(f field) []field {
	if !f.isSet() {
		return nil
	}
	if f.value.Kind != yaml.SequenceNode {
		return []field{f}
	}
	list := make([]field, len(f.value.Content))
	for i, node := range f.value.Content {
		list[i] = field{key: f.key, line: node.Line, value: resolveAlias(node)}
	}
	return list
}

// text reads a single value as it was typed, so that 007 stays 007. It returns
// "" after a problem.
func (r *fileReader) text(f field, normalize normalizer) string {
	if !f.isSet() {
		return ""
	}
	text := strings.TrimSpace(f.value.Value)
	switch {
	case f.value.Kind != yaml.ScalarNode:
		r.add(f.line, "%s needs a single value, but has %s", f.key, describe(f.value))
		return ""
	case !strings.HasPrefix(f.value.ShortTag(), "!!"):
		r.add(f.line, "%s has the YAML tag %s; a value that starts with ! needs quotes", f.key, quote(f.value.Tag))
		return ""
	case text == "" || isNull(f.value):
		r.addEmpty(f)
		return ""
	}
	normal, err := normalize(text)
	if err != nil {
		r.add(f.line, "%s: %s %v", f.key, quoteValue(f.key, text), err)
		return ""
	}
	r.checkAfterHelm(f, normalize)
	return normal
}

func (r *fileReader) addEmpty(f field) {
	r.add(f.line, "%s is empty; give it a value or remove the key", f.key)
}

// list reads a list that may not be empty, sorted and without repeats.
func (r *fileReader) list(f field, normalize normalizer) []string {
	list := items(f)
	if f.isSet() && len(list) == 0 {
		r.addEmpty(f)
	}
	var values []string
	for _, item := range list {
		if value := r.text(item, normalize); value != "" {
			values = append(values, value)
		}
	}
	slices.Sort(values)
	return slices.Compact(values)
}

// optionalList is like list, but allows an empty list.
func (r *fileReader) optionalList(f field, normalize normalizer) []string {
	if len(items(f)) == 0 {
		return nil
	}
	return r.list(f, normalize)
}

func (r *fileReader) boolean(f field) bool {
	return r.text(f, normalizeBool) == "true"
}

// refuseKeys records a problem for each of the keys that is present.
func (r *fileReader) refuseKeys(f map[string]field, with string, keys ...string) {
	for _, key := range keys {
		if f[key].isSet() {
			r.add(f[key].line, "%s has no effect with %s; remove it", key, with)
		}
	}
}
