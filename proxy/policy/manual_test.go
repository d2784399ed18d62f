package policy

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func manualPage(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile(moduleRoot + "/docs/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// manualSection returns the text under a heading, up to the next heading.
func manualSection(t *testing.T, page, heading string) string {
	t.Helper()
	_, rest, found := strings.Cut(manualPage(t, page), "# "+heading+"\n")
	if !found {
		t.Fatalf("%s has no heading %q", page, heading)
	}
	section, _, _ := strings.Cut(rest, "\n##")
	return section
}

var (
	resultRow = regexp.MustCompile(`(?m)^\|(.*)\| (Accepted with a warning|Accepted|Rejected)`)
	codeSpan  = regexp.MustCompile("`([^`]+)`")
)

func TestTheManualsTablesSayWhatCheckDoes(t *testing.T) {
	for _, table := range []struct {
		page, heading string
		// rule makes a rule's keys from the code in a row.
		rule func(code []string) string
	}{
		{"policy.md", "match", func(code []string) string { return "match: " + code[0] + ", aws: {role: payments-api}" }},
		{"policy-sharing.md", "Matching by labels needs a template", func(code []string) string { return "match: " + code[0] + ", " + code[1] }},
		{"policy-sharing.md", "A template must give different namespaces different identities", func(code []string) string {
			templates := slices.DeleteFunc(code, func(text string) bool { return text == "mayClaim" })
			return "match: {namespaces: '*'}, mayClaim: {aws: ['" + strings.Join(templates, "', '") + "']}"
		}},
	} {
		rows := resultRow.FindAllStringSubmatch(manualSection(t, table.page, table.heading), -1)
		if len(rows) < 5 {
			t.Errorf("only %d examples were found under %q", len(rows), table.heading)
		}
		for _, row := range rows {
			var code []string
			for _, span := range codeSpan.FindAllStringSubmatch(row[1], -1) {
				code = append(code, span[1])
			}
			got := "Accepted"
			p, err := Parse("policy.yaml", []byte(file("name: a, "+table.rule(code))))
			if err != nil {
				got = "Rejected"
			} else if len(p.Warnings()) > 0 {
				got = "Accepted with a warning"
			}
			if got != row[2] || strings.Contains(fmt.Sprint(err), "not valid YAML") {
				t.Errorf("%s: the manual says %q, but the result is %q: %v", row[1], row[2], got, err)
			}
		}
	}
}

func TestTheManualsCapsAndTemplatesGiveWhatItSays(t *testing.T) {
	const keptCap = "The cap of a rule that pods can choose"
	for _, c := range []struct {
		heading string
		block   int
		pod     Caller
		// gets maps the role that the pod claims, or "" for no claim, to the outcome.
		gets pairs
	}{
		{"mayClaim", 0, pod("payments", "api", nil), pairs{
			"payments.api": "web-identity payments.api", "billing.api": "no_consent",
			"team/payments.api": "no_consent", "arn:aws:iam::444455556666:role/payments.api": "no_consent",
		}},
		{keptCap, 0, pod("payments", "api", pairs{"tier": "batch"}), pairs{"billing.api": "no_consent", "payments.api": "web-identity payments.api"}},
		{"Templates", 0, pod("shop", "api", nil), pairs{"": "assume-role k8s.shop.api"}},
		{keptCap, 1, managed("shop", "api"), pairs{"": "assume-role k8s.shop.default", "k8s.shop.api": "no_consent"}},
	} {
		p := mustParse(t, yamlBlock.FindAllStringSubmatch(manualSection(t, "policy-sharing.md", c.heading), -1)[c.block][1])
		for role, want := range c.gets {
			c.pod.Pod.ServiceAccountAnnotations = nil
			if role != "" {
				c.pod.Pod.ServiceAccountAnnotations = pairs{annotationRoleARN: role}
			}
			if got := outcome(p.Decide(c.pod, onAWS)); got != want {
				t.Errorf("%s: claiming %q gives %q, want %q", c.heading, role, got, want)
			}
		}
	}
}

func TestTheManualsTestsPassWithItsIncludedFile(t *testing.T) {
	files := yamlBlock.FindAllStringSubmatch(manualSection(t, "policy-sharing.md", "Included files"), -1)
	p := fromFiles(t, pairs{MainKey: files[0][1], "payments.yaml": files[1][1]})
	tests := yamlBlock.FindStringSubmatch(manualSection(t, "policy-files.md", "Testing what pods get"))[1]
	if results, err := p.RunTests("-", strings.NewReader(tests), DefaultSettings()); err != nil || results.Passed == 0 || len(results.Failures) > 0 {
		t.Errorf("%+v, %v", results, err)
	}
}
