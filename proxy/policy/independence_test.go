package policy

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/providers"
)

// numbered repeats a text, in which # stands for the number of the repeat.
func numbered(n int, text string) []string {
	list := make([]string, n)
	for i := range list {
		list[i] = strings.ReplaceAll(text, "#", fmt.Sprint(i))
	}
	return list
}

func commas(list []string) string { return "[" + strings.Join(list, ", ") + "]" }

// aliased makes a small file that has about this many values once its aliases are expanded.
func aliased(values int) string {
	first := "name: a, match: {podLabels: unused}, mayClaim: &c {azure: [&g " + guidA + strings.Repeat(", *g", 499) + "]}"
	return file(append([]string{first}, numbered(values/510, "name: a#, match: {podLabels: unused}, mayClaim: *c")...)...)
}

// Each of these files is broken. The empty name stands for a file that is missing.
var brokenFiles = pairs{
	"":          "",
	"emptied":   "",
	"a typo":    "version: 1\nrulez: []",
	"cut short": "version: 1\nrules: [",
	"oversized": strings.Repeat("#", maxFileSize+1),
	"via: node": file("name: a, azure: {via: node}"),
}

func TestOneTeamsTemplateBreaksNoOtherTeamsFile(t *testing.T) {
	p := fromFiles(t, pairs{
		MainKey: file("include: payments, namespaces: payments, mayClaim: {aws: 'payments.*'}",
			"include: shop, mayClaim: {aws: 'shop-*'}, namespaces: "+commas(numbered(65, "shop-#"))),
		"payments": file("name: api, aws: {role: 'payments.${namespace}'}"),
		"shop":     file("name: all, aws: {role: '${namespace}.${serviceAccount}'}"),
	})
	if got := outcome(p.Decide(pod("shop-1", "web", nil), onAWS)); got != "assume-role shop-1.web" || len(p.Broken()) > 0 {
		t.Errorf("got %q, and the problems %v", got, p.Broken())
	}
}

func TestATemplateTakesNothingFromOutsideItsCap(t *testing.T) {
	p := fromFiles(t, pairs{
		MainKey:    file("include: payments, namespaces: pay, mayClaim: {aws: 'payments.*'}", "include: rest, namespaces: '*', mayClaim: {aws: 'shop-*'}"),
		"payments": file("name: api, aws: {role: 'payments.${namespace}'}"),
		"rest":     file("name: all, aws: {role: '${namespace}.${serviceAccount}'}"),
	})
	if got := outcome(p.Decide(pod("payments", "pay", nil), onAWS)); got != "no_consent" {
		t.Errorf("the namespace payments gets %q", got)
	}
}

func TestFilesShareNoLimit(t *testing.T) {
	p := fromFiles(t, pairs{
		MainKey: file(numbered(3, "include: t#, namespaces: t#, mayClaim: {}")...),
		"t0":    file(numbered(maxRules/2+2, "name: r#")...), "t1": file(numbered(maxRules/2, "name: r#")...), "t2": aliased(80_000),
	})
	if len(p.Broken()) > 0 {
		t.Error(p.Broken())
	}
}

func TestAFileThatMultipliesItsSizeBreaksOnlyItself(t *testing.T) {
	for name, c := range map[string]struct{ include, text, cause string }{
		"by aliases":              {"include: t#", aliased(20_000), "fewer aliases"},
		"by being included often": {"include: t0", file(numbered(2000, "name: r#")...), "included 99 times"},
	} {
		t.Run(name, func(t *testing.T) {
			files := pairs{"large": file(numbered(5000, "name: r#")...)}
			files[MainKey] = file(append(numbered(99, c.include+", namespaces: t#, mayClaim: {}"), "include: large, namespaces: large, mayClaim: {}")...)
			for _, team := range numbered(99, "t#") {
				files[team] = c.text
			}
			if p := fromFiles(t, files); p.Len() != 5000 || len(p.Broken()) != 99 || !strings.Contains(p.Broken()[0].Cause, c.cause) {
				t.Errorf("%d rules, and the problems %v", p.Len(), p.Broken())
			}
		})
	}
}

func TestAFilesPlaceInTheValuesDoesNotCountAsItsSize(t *testing.T) {
	values := "policy: {rules: [{include: b, namespaces: b, mayClaim: {}}]}\npolicyFiles:\n  a: |\n    version: 1" +
		strings.Repeat("\n", maxFileSize) + "  b: |\n    version: 1\n    rulez: []\n"
	p, _, err := FromValues([]string{"-"}, strings.NewReader(values))
	if want := fmt.Sprintf(`-:%d: unknown key "rulez"`, maxFileSize+6); err != nil || !strings.HasPrefix(p.Broken().Error(), want) {
		t.Errorf("got %v, %v", p.Broken(), err)
	}
}

func TestOneFilesWarningsHideNoOthers(t *testing.T) {
	for name, text := range map[string]string{
		"too many warnings":    file(numbered(2*maxProblems, "name: r#")...),
		"too many comparisons": file(numbered(2, "name: r#, match: {serviceAccounts: "+commas(numbered(10_000, "a#"))+"}")...),
	} {
		warnings := fromFiles(t, pairs{
			MainKey: file("include: a, namespaces: a, mayClaim: {}", "include: b, namespaces: b, mayClaim: {}", "name: node, match: {namespaces: '*'}, aws: {via: node}"),
			"a":     text, "b": file("name: first", "name: second"),
		}).Warnings()
		for _, want := range []string{`rule "b/second" never applies`, `rule "node" has via: node`} {
			if !strings.Contains(strings.Join(warnings, "\n"), want) {
				t.Errorf("%s: %q is not among %d warnings", name, want, len(warnings))
			}
		}
	}
}

func TestABrokenFileOpensNoneOfItsTeamsIdentitiesToViaNode(t *testing.T) {
	load := func(mayClaim, team string, exists bool) *Policy {
		files := pairs{MainKey: file("name: node, match: {namespaces: system}, azure: {via: node}", "include: team, namespaces: team, mayClaim: {azure: "+mayClaim+"}")}
		if exists {
			files["team"] = team
		}
		return fromFiles(t, files)
	}
	reserved := func(p *Policy) (ids []string) {
		grant := p.Decide(pod("system", "a", nil), onAzure).Grant
		if grant.AzureAllReserved != nil {
			return []string{"all"}
		}
		for _, identity := range grant.AzureReserved {
			ids = append(ids, identity.ClientID)
		}
		return ids
	}
	valid := file("name: a, azure: {clientId: "+guidA+"}", "name: b, mayClaim: {azure: "+guidB+"}")
	for name, text := range brokenFiles {
		want := func(when string, p *Policy, ids ...string) {
			if got := reserved(p); !slices.Equal(got, ids) {
				t.Errorf("%q, %s: %q are reserved, want %q", name, when, got, ids)
			}
		}
		want("under a list", load(guidA, text, name != ""), guidA)
		want("at the start", load("'*'", text, name != ""), "all")
		previous := load("'*'", valid, true)
		want("before it broke", previous, guidA, guidB)
		for range 2 {
			next := load("'*'", text, name != "")
			next.Follow(previous)
			want("after a reload", next, guidA, guidB)
			previous = next
		}
		mended := load("'*'", "version: 1", true)
		mended.Follow(previous)
		want("once it names nothing", mended)
	}
}

// teamCap is a cap that may well overlap the caps of other teams.
func (c chooser) teamCap(team string) string {
	return fmt.Sprintf("mayClaim: {aws: '%s', azure: '%s', gcp: '%s'}", c.of("*", "arn:*", "k.*", team+"*", "k.${namespace}.*"),
		c.of("*", clientID(team), clientID(team)), c.of("*", "*@k.iam.gserviceaccount.com", "direct"))
}

// teamFile writes a team's file anew, or breaks or removes it.
func (c chooser) teamFile(files pairs, name string) {
	var rules []string
	for i := range c.IntN(4) {
		azure := clientID(c.of(someNamespaces...))
		rules = append(rules, fmt.Sprintf("name: t%d, %s%s", i, c.of("", "", "match: {"+c.match()+"}, "), c.of(
			c.grant(), c.grant(), "deny: true", "azure: {clientId: "+azure+"}", "mayClaim: {azure: "+azure+"}",
			"aws: {role: '"+c.of("k.${namespace}.${serviceAccount}", "k.a.${namespace}", "${namespace}.${serviceAccount}")+"'}")))
	}
	switch {
	case c.IntN(4) == 0:
		kind := c.of("", "emptied", "a typo", "cut short", "oversized", "via: node")
		if files[name] = brokenFiles[kind]; kind == "" {
			delete(files, name)
		}
	case len(rules) == 0:
		files[name] = "version: 1"
	default:
		files[name] = file(rules...)
	}
}

// sharedPolicy returns a main file with three includes among other rules, and the teams' files.
func (c chooser) sharedPolicy() pairs {
	files := pairs{}
	rules := []string{
		"name: node, match: {namespaces: " + c.of(someNamespaces...) + "}, aws: {via: node}, azure: " + c.of("{via: node}", "[{clientId: "+guidA+"}, {via: node}]"),
		"name: chosen, match: {namespaces: ['a*', 'b*'], " + c.of("podLabels: x", "serviceAccounts: a") + "}" + c.of("", ", fallback: true, aws: {role: shared}"),
	}
	for _, name := range numbered(3, "team#") {
		team := c.of(someNamespaces...)
		rules = append(rules, fmt.Sprintf("include: %s, namespaces: '%s', %s", name, team+c.of("", "", "*"), c.teamCap(team)))
		c.teamFile(files, name)
	}
	c.Shuffle(len(rules), func(i, j int) { rules[i], rules[j] = rules[j], rules[i] })
	files[MainKey] = file(append(rules, "name: rest, "+c.of("mayClaim: {}", "deny: true", "deny: false", "mayClaim: {aws: 'k.${namespace}.*'}"))...)
	return files
}

func TestChangingAnIncludedFileChangesNoDecisionOutsideItsInclude(t *testing.T) {
	envs := []Env{onAWS, onAzure, {Cloud: providers.GCP, Federated: true, Sources: GKE}}
	seen := map[string]int{}
	for seed := range uint64(600) {
		c := chooser{rand.New(rand.NewPCG(seed, 2))}
		files, changed := c.sharedPolicy(), c.of(numbered(3, "team#")...)
		if seed%200 == 0 {
			// Each file is within its limits, but together they have more values than one file may have.
			for _, name := range numbered(3, "team#") {
				files[name] = aliased(maxValues/3+1000) + strings.Repeat("#", 20_000)
			}
		}
		before := fromFiles(t, files)
		c.teamFile(files, changed)
		after := fromFiles(t, files)
		include := before.rules[slices.IndexFunc(before.rules, func(r *Rule) bool { return r.Include == changed })]
		for range 40 {
			caller := c.pod(c.of(someNamespaces...), []string{"k.a.b", "k.b.a", "a.b", "shared"})
			for _, env := range envs {
				was, is := before.Decide(caller, env), after.Decide(caller, env)
				if include.allowsAnyAzure() { // such a file says which identities via: node must not reach
					is.Grant.AzureReserved, is.Grant.AzureAllReserved = was.Grant.AzureReserved, was.Grant.AzureAllReserved
				}
				switch {
				case !admits(include.Namespaces, caller.Pod.Namespace):
					if !reflect.DeepEqual(was, is) {
						t.Fatalf("seed %d: a change of %s turns\n%+v into\n%+v for\n%+v under\n%s", seed, changed, was, is, caller.Pod, files[MainKey])
					}
					if kind, _, _ := strings.Cut(is.Source, " "); len(is.Identities) > 0 {
						seen[fmt.Sprint(env.Cloud, " from ", kind)]++
					}
					seen["reservations"] += len(is.Grant.AzureReserved)
				case after.Included()[changed].Version == 0 && len(is.Identities) > 0 && !slices.Equal(was.Identities, is.Identities):
					t.Fatalf("seed %d: breaking %s gives %v to\n%+v under\n%s", seed, changed, is.Identities, caller.Pod, files[MainKey])
				case !reflect.DeepEqual(was, is):
					seen["changes inside the include"]++
				}
			}
		}
	}
	for _, kind := range []string{
		"aws from rule", "aws from fallback", "aws from pod", "aws from service", "azure from rule", "azure from service",
		"gcp from rule", "gcp from service", "reservations", "changes inside the include",
	} {
		if seen[kind] < 20 {
			t.Errorf("the generator made only %d cases of %q", seen[kind], kind)
		}
	}
}

func TestManyTeamsWithTheSameTemplateAreReviewedInFull(t *testing.T) {
	files := pairs{MainKey: file(append(numbered(990, "include: t#, namespaces: t#, mayClaim: {aws: '${namespace}.*'}"),
		"name: ops, match: {namespaces: ops}, aws: {role: t989.admin}")...)}
	for _, team := range numbered(990, "t#") {
		files[team] = file(numbered(5, "name: r#, match: {serviceAccounts: a#}, aws: {role: "+team+".r#}")...)
	}
	if warnings := fromFiles(t, files).Warnings(); len(warnings) != 1 || !strings.Contains(warnings[0], `a namespace named "t989" can reach`) {
		t.Errorf("%d warnings, such as %q", len(warnings), warnings[:min(len(warnings), 2)])
	}
}
