package policy

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"sigs.k8s.io/yaml"
)

const (
	moduleRoot = "../.."
	schemaPath = moduleRoot + "/docs/policy.schema.json"
)

var (
	yamlBlock      = regexp.MustCompile("(?ms)^ *```ya?ml\n(.*?)^ *```")
	startsAsPolicy = regexp.MustCompile(`^(\s*#.*\n)*\s*version: "?1\b`)
)

// examples returns the policies that users may copy, by where they stand.
func examples(t *testing.T) map[string][]string {
	t.Helper()
	found := map[string][]string{}
	err := fs.WalkDir(os.DirFS(moduleRoot), ".", func(path string, entry fs.DirEntry, err error) error {
		top, _, _ := strings.Cut(path, "/")
		published := slices.Contains([]string{".", "README.md", "docs", "deploy"}, top)
		if err == nil && entry.IsDir() && !published {
			return fs.SkipDir
		}
		if err != nil || !published || !slices.Contains([]string{".md", ".yaml"}, filepath.Ext(path)) {
			return err
		}
		data, err := os.ReadFile(filepath.Join(moduleRoot, path))
		texts := []string{string(data)}
		for _, block := range yamlBlock.FindAllStringSubmatch(string(data), -1) {
			texts = append(texts, block[1])
		}
		for _, text := range texts {
			if startsAsPolicy.MatchString(text) {
				found[path] = append(found[path], text)
			}
		}
		return err
	})
	if err != nil || len(found["docs/policy.md"]) == 0 {
		t.Fatalf("no examples were found in docs/policy.md: %v", err)
	}
	return found
}

func schemaCheck(t *testing.T) func(text string) error {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(schemaPath)
	if err != nil {
		t.Fatal(err)
	}
	return func(text string) error {
		data, err := yaml.YAMLToJSON([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		value, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
		if err != nil {
			t.Fatal(err)
		}
		return schema.Validate(value)
	}
}

func TestEveryPublishedExampleLoadsAndFitsTheSchema(t *testing.T) {
	check := schemaCheck(t)
	for path, texts := range examples(t) {
		for _, text := range texts {
			if _, err := Parse(path+" (example)", []byte(text)); err != nil {
				t.Errorf("%v\n%s", err, text)
			} else if err := check(text); err != nil {
				t.Errorf("%s: %v\n%s", path, err, text)
			}
		}
	}
}

func TestTheSchemaAgreesWithTheParser(t *testing.T) {
	check := schemaCheck(t)
	for _, text := range []string{
		sample(t), understood(t, mustParse(t, sample(t))), understood(t, Empty()), withFallback, shared, understood(t, mustParse(t, shared)),
		`{version: "1", rules: }`,
		file("name: a, deny: true", "name: b, deny: false, match: {podLabels: {a: b, c: 1}}, tokenlessCredentials: false, allowPaths: []"),
		granting("azure: {clientId: " + strings.ToUpper(guidA) + ", tenantId: example.onmicrosoft.com}, aws: {role: r, externalId: 12}"),
	} {
		mustParse(t, text)
		if err := check(text); err != nil {
			t.Errorf("the schema refuses what the parser takes: %v\n%s", err, text)
		}
	}
	for _, c := range wrongShapes {
		if check(c.text) == nil {
			t.Errorf("the schema takes %s", c.name)
		}
	}
}

func TestTheSchemaAndTheManualNameEveryKey(t *testing.T) {
	type object struct {
		Properties map[string]json.RawMessage
	}
	var schema struct {
		object
		Definitions map[string]object
	}
	data, err := os.ReadFile(schemaPath)
	if err != nil || json.Unmarshal(data, &schema) != nil {
		t.Fatalf("unreadable schema: %v", err)
	}
	manual, err := os.ReadFile(moduleRoot + "/docs/policy.md")
	if err != nil {
		t.Fatal(err)
	}
	words := slices.Concat(pathGroups, sourceNames)
	all := policySections
	for i := range all {
		described := schema.Definitions[all[i].name[strings.LastIndex(all[i].name, " ")+1:]]
		if i == 0 {
			described = schema.object
		}
		if got, want := slices.Sorted(maps.Keys(described.Properties)), slices.Sorted(slices.Values(all[i].keys)); !slices.Equal(got, want) {
			t.Errorf("for %s the schema has %v, and the parser %v", all[i].name, got, want)
		}
		words = append(words, all[i].keys...)
	}
	for _, word := range words {
		if !bytes.Contains(manual, []byte("`"+word+"`")) {
			t.Errorf("docs/policy.md does not describe %s", word)
		}
	}
}
