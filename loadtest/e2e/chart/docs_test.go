//go:build e2e

package chart

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestTheManualListsEveryValue(t *testing.T) {
	manual := readFile(t, root+"docs/chart-values.md")
	var values map[string]any
	if err := yaml.Unmarshal([]byte(readFile(t, chart+"/values.yaml")), &values); err != nil {
		t.Fatal(err)
	}
	var visit func(prefix string, values map[string]any)
	visit = func(prefix string, values map[string]any) {
		for key, value := range values {
			switch inner, _ := value.(map[string]any); {
			case strings.Contains(manual, "`"+prefix+key+"`") && (len(inner) == 0 || key == "resources"):
			case len(inner) > 0:
				visit(prefix+key+".", inner)
			default:
				t.Errorf("docs/chart-values.md lacks %s", prefix+key)
			}
		}
	}
	visit("", values)
}

func TestTheGuidesValuesRenderAndTheirPoliciesPassCheck(t *testing.T) {
	example := regexp.MustCompile("(?s)```yaml\n# values.yaml\n(.*?)```")
	for _, guide := range []string{"docs/eks.md", "docs/aks.md"} {
		blocks := example.FindAllStringSubmatch(readFile(t, root+guide), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no values", guide)
		}
		for _, block := range blocks {
			check := goRun("./cmd/imds-proxy", "check", "--policy=-", "--callers=kubernetes")
			check.Stdin = strings.NewReader(policyText(t, render(t, block[1])))
			if out, err := check.CombinedOutput(); err != nil {
				t.Errorf("%s: %v\n%s\n%s", guide, err, out, block[1])
			}
		}
	}
}
