package policy

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf16"
)

var update = flag.Bool("update", false, "rewrite the golden files")

const (
	guidA = "aaaaaaaa-2222-3333-4444-555555555555"
	guidB = "bbbbbbbb-2222-3333-4444-555555555555"
	base  = "arn:aws:iam::111122223333:role/"
)

func sample(t testing.TB) string {
	t.Helper()
	data, err := os.ReadFile("testdata/version1.yaml")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// file makes a policy whose first rule is on line 3.
func file(rules ...string) string {
	return "version: 1\nrules:\n- {" + strings.Join(rules, "}\n- {") + "}\n"
}

// granting makes a policy of one rule for one namespace.
func granting(keys string) string {
	return file("name: a, match: {namespaces: [a]}, " + keys)
}

func mustParse(t testing.TB, text string) *Policy {
	t.Helper()
	p, err := Parse("policy.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func understood(t testing.TB, p *Policy) string {
	t.Helper()
	text, err := p.Document().YAML()
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestAVersion1PolicyKeepsItsMeaning(t *testing.T) {
	const golden = "testdata/version1.understood.yaml"
	p := mustParse(t, sample(t))
	got := "# hash " + p.Hash() + "\n" + understood(t, p)
	if *update {
		if err := os.WriteFile(golden, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(golden); err != nil || got != string(want) {
		t.Errorf("the policy is no longer understood as %s says (%v):\n%s", golden, err, got)
	}
}

func TestFilesAsPeopleWriteThemMeanTheSameAsTheCleanOne(t *testing.T) {
	clean := sample(t)
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	want := mustParse(t, clean)
	for name, text := range map[string]string{
		"CRLF":                     with("\n", "\r\n"),
		"CR":                       with("\n", "\r"),
		"a BOM":                    "\ufeff" + clean,
		"UTF-16LE with CRLF":       inUTF16("\ufeff"+with("\n", "\r\n"), binary.LittleEndian),
		"UTF-16BE":                 inUTF16("\ufeff"+clean, binary.BigEndian),
		"UTF-16 without a BOM":     inUTF16(clean, binary.LittleEndian),
		"UTF-16BE without a BOM":   inUTF16(clean, binary.BigEndian),
		"a leading ---":            "---\n" + clean,
		"a trailing ---":           clean + "---\n",
		"no final newline":         strings.TrimSpace(clean),
		"a quoted version":         with("version: 1\n", "version: \"1\"\n"),
		"single values for lists":  with("[reports]", "reports", `["api-*"]`, "api-*", "[https://vault.azure.net]", "https://vault.azure.net", "[{via: node}]", "{via: node}"),
		"an address alone":         with("198.51.100.7/32", "198.51.100.7"),
		"a mapped address":         with("198.51.100.7/32", `"::ffff:198.51.100.7"`),
		"GUIDs in capitals":        with("aaaaaaaa", "AAAAAAAA", "cccccccc", "CCCCCCCC", "eeeeeeee", "EEEEEEEE"),
		"a GUID in braces":         with(guidB, `"{`+guidB+`}"`),
		"lists in another order":   with("[payments, billing]", "[billing, payments, billing]"),
		"a selector respelled":     with("tier=backend,env in (test,prod)", "env in (prod, test), tier == backend"),
		"other booleans":           with("deny: true", "deny: yes", "fallback: true", `fallback: "True"`),
		"defaults written out":     with("{role: reports}", "{role: reports, via: assume-role, session: service-account, sessionTags: false}"),
		"digits without quotes":    with(`"007"`, "007"),
		"anchors and merges":       with("{via: node}\n", "&node {via: node}\n", "[{via: node}]", "[{<<: *node}]"),
		"a key that overrides one": with("{role: reports}", "{<<: {role: other}, role: reports}"),
		"what check prints":        understood(t, want),
	} {
		t.Run(name, func(t *testing.T) {
			if text == clean {
				t.Fatal("the variant changed nothing")
			}
			if got := mustParse(t, text); got.Hash() != want.Hash() || understood(t, got) != understood(t, want) {
				t.Errorf("understood as:\n%s", understood(t, got))
			}
		})
	}
	if mustParse(t, with("billing", "billing2")).Hash() == want.Hash() {
		t.Error("another policy has the same hash")
	}
}

func TestLabelsMayBeWrittenAsInAManifest(t *testing.T) {
	asMap := mustParse(t, file("name: a, deny: true, match: {podLabels: {tier: web, app: shop}}"))
	if got := asMap.rules[0].Match.PodLabels; got != "app=shop,tier=web" {
		t.Errorf("selector = %q", got)
	}
}

func TestTheListOfRulesMayBeEmpty(t *testing.T) {
	for _, text := range []string{"version: 1\nrules: []", "version: 1\nrules:\n", "version: 1"} {
		if p := mustParse(t, text); p.Len() != 0 || p.Hash() != Empty().Hash() {
			t.Errorf("%q is not the empty policy", text)
		}
	}
}

type refusedFile struct {
	name, text string
	line       int
	cause      string
}

// wrongShapes are the problems that the JSON Schema must find too.
var wrongShapes = []refusedFile{
	{"no version", "rules: []", 1, "version is missing"},
	{"a later version", "version: 2\nrules: [{new: key}]", 1, "reads version 1"},
	{"a list at the top", "- name: a", 1, "needs keys and values"},
	{"a misspelt key", file("name: a, match: {namepsaces: [a]}, aws: {role: r}"), 3, `did you mean "namespaces"`},
	{"a singular key", file("name: a, match: {namespace: a}, aws: {role: r}"), 3, `did you mean "namespaces"`},
	{"a key in another case", granting("azure: [{client_id: " + guidA + "}]"), 3, `did you mean "clientId"`},
	{"a longer key", granting("aws: {roleArn: r}"), 3, `did you mean "role"`},
	{"a key that is near two others", granting("gcs: {via: direct}"), 3, `did you mean "gcp"`},
	{"a short key that is near none", granting("a: b"), 3, "use one of name"},
	{"a colon without a space", granting("aws: {role:r}"), 3, "a colon needs a space"},
	{"an unheard-of key", granting("colour: blue"), 3, "use one of name, match"},
	{"a key at the wrong depth", granting("role: r"), 3, "it belongs in aws"},
	{"chart values", "version: 1\npolicy: {}", 2, `unknown key "policy"`},
	{"no name", file("deny: true"), 3, "no name"},
	{"a cut ARN", granting("aws: {role: 'arn:aws:iam::1111222'}"), 3, "not a whole role ARN"},
	{"an ARN without a name", granting("aws: {role: '" + base + "'}"), 3, "not a whole role ARN"},
	{"an ARN without its start", granting("aws: {role: '111122223333:role/r'}"), 3, "not a role"},
	{"an instance profile", granting("aws: {role: 'arn:aws:iam::111122223333:instance-profile/r'}"), 3, "not a whole role ARN"},
	{"a cut GUID", granting("azure: {clientId: aaaaaaaa-2222}"), 3, "not a GUID"},
	{"a cut policy ARN", granting("aws: {role: r, policyArns: [ReadOnly]}"), 3, "not a whole policy ARN"},
	{"a cut resource id", granting("azure: {clientId: " + guidA + ", resourceId: /subscriptions/x}"), 3, "resource id"},
	{"a scope for a resource", granting("azure: {clientId: " + guidA + ", resources: 'https://vault.azure.net/.default'}"), 3, "remove /.default"},
	{"a misspelt via", granting("aws: {role: r, via: webidentity}"), 3, `did you mean "web-identity"`},
	{"the other cloud's via", granting("aws: {role: r, via: federated}"), 3, "use one of assume-role"},
	{"a misspelt group", granting("allowPaths: [userdata]"), 3, `did you mean "user-data"`},
	{"a wildcard path", granting("allowPaths: ['/latest/*']"), 3, "no wildcard"},
	{"an escaped prefix", granting("relayPaths: ['/a/%2e']"), 3, "has no %"},
	{"nested containers beside deny", file("name: a, deny: true, nestedContainers: true"), 3, "could have no effect"},
	{"a relay for anyone", file("name: a, relayPaths: /a/"), 3, "any pod author could claim"},
	{"a doubtful boolean", granting("deny: maybe"), 3, "neither true nor false"},
	{"a list for a role", granting("aws: {role: [a, b]}"), 3, "needs a single value"},
	{"a role in place of aws", granting("aws: reports"), 3, "aws needs keys and values"},
	{"no role", granting("aws: {}"), 3, "names no role"},
	{"no client id", granting("azure: [{objectId: " + guidA + "}]"), 3, "no clientId"},
	{"a grant without a match", file("name: a, aws: {role: r}"), 3, "any pod author could claim"},
	{"a grant by label", file("name: a, match: {podLabels: a=b}, allowPaths: [user-data]"), 3, "any pod author could claim"},
	{"a grant by service account", file("name: a, match: {serviceAccounts: [a]}, tokenlessCredentials: true"), 3, "any pod author could claim"},
	{"an empty match", file("name: a, match: {}, deny: true"), 3, "match is empty"},
	{"an empty list", file("name: a, match: {namespaces: []}, deny: true"), 3, "namespaces is empty"},
	{"an empty name", file("name: a, match: {namespaces: ['']}, deny: true"), 3, "namespaces is empty"},
	{"a key without a value", file("name: a, match: {namespaces: a, serviceAccounts: }, deny: true"), 3, "serviceAccounts is empty"},
	{"an empty selector", file("name: a, match: {podLabels: ''}, deny: true"), 3, "podLabels is empty"},
	{"an empty list of resources", granting("azure: {clientId: " + guidA + ", resources: []}"), 3, "resources is empty"},
	{"names in one string", file("name: a, match: {namespaces: 'a, b'}, deny: true"), 3, "write a list"},
	{"a regexp for a wildcard", file("name: a, match: {namespaces: 'ci-.*'}, deny: true"), 3, "can match no namespace"},
	{"deny with a grant", granting("deny: true, aws: {role: r}"), 3, "could have no effect"},
	{"fallback without an identity", granting("fallback: true"), 3, "no identity to fall back on"},
	{"policyArns with node", granting("aws: {via: node, policyArns: ['arn:aws:iam::aws:policy/A']}"), 3, "policyArns has no effect"},
	{"a role with node", granting("aws: {via: node, role: r}"), 3, "role has no effect"},
	{"externalId with web-identity", granting("aws: {via: web-identity, role: r, externalId: ab}"), 3, "externalId has no effect"},
	{"sessionTags with web-identity", granting("aws: {via: web-identity, role: r, sessionTags: true}"), 3, "sessionTags has no effect"},
	{"clientId with node", granting("azure: [{via: node, clientId: " + guidA + "}]"), 3, "clientId has no effect"},
	{"an include for anyone", file("include: a.yaml, mayClaim: {}"), 3, "no namespaces"},
	{"an include without a cap", file("include: a.yaml, namespaces: a"), 3, "no mayClaim"},
	{"an include from another folder", file("include: ../a.yaml, namespaces: a, mayClaim: {}"), 3, "no folder"},
	{"an include with a match", file("include: a.yaml, match: {namespaces: a}, mayClaim: {}"), 3, "use one of include"},
	{"a cap without a cloud", granting("mayClaim: [a]"), 3, "mayClaim needs keys and values (aws, "},
	{"a cap without a value", granting("mayClaim: "), 3, "mayClaim needs keys and values"},
	{"part of a client id", granting("mayClaim: {azure: 'aaaaaaaa-*'}"), 3, "not a GUID"},
	{"an unknown variable", granting("aws: {role: '${pod}'}"), 3, "unknown variable"},
	{"cidrs with namespaces", file("name: a, match: {namespaces: a, cidrs: 10.0.0.0/8}, deny: true"), 3, "nothing could match"},
}

var otherProblems = []refusedFile{
	{"an empty file", "", 1, "file is empty"},
	{"only comments", "# version: 1\n---\n", 1, "file is empty"},
	{"a second document", "version: 1\nrules: []\n---\nversion: 1\n", 3, "second document"},
	{"a tab indent", "version: 1\nrules:\n\t- name: a\n", 3, "not tabs"},
	{"a tab after a plain value", "version: 1\nrules:\n  - name: a\n\tdeny: true\n", 4, "not tabs"},
	{"no-break spaces", "version: 1\nrules:\n\u00a0 - name: a\n", 3, "no-break spaces"},
	{"a no-break space after a key", "version: 1\nrules:\u00a0[]\n", 2, "no-break spaces"},
	{"a Markdown fence", "```yaml\nversion: 1\n```\n", 1, "Markdown fence"},
	{"a key out of line", "version: 1\nrules:\n  - name: a\n   deny: true\n", 4, "line up"},
	{"another encoding", "version: 1\n# caf\xe9\n", 2, "not UTF-8"},
	{"half a UTF-16 character", inUTF16("\ufeffversion: 1", binary.LittleEndian) + "x", 1, "cut short"},
	{"a rule hidden in a comment", "version: 1\n# harmless\u2028rules: [{name: a}]\n", 2, "control character"},
	{"an open bracket", "version: 1\nrules: [\n  {name: a\n", 4, "not valid YAML"},
	{"a bare wildcard", "version: 1\nrules:\n- match:\n    namespaces: [*]\n", 4, "put quotes"},
	{"a bare leading wildcard", "version: 1\nrules:\n- match:\n    namespaces: [*-prod]\n", 4, "put quotes"},
	{"a bare negated label", "version: 1\nrules:\n- name: a\n  match:\n    podLabels: !canary ,tier=web\n", 5, "put quotes"},
	{"a bare negation", "version: 1\nrules:\n- name: a\n  match:\n    podLabels: !canary\n", 5, "needs quotes"},
	{"a bare negation with a space", "version: 1\nrules:\n- name: a\n  match:\n    podLabels: ! canary\n", 5, "needs quotes"},
	{"a bad external id", granting("aws: {role: r, externalId: a b}"), 3, "the value is not an external id"},
	{"a repeated key", "version: 1\nrules:\n- name: a\n  deny: true\n  deny: false\n", 5, "repeated (first on line 4)"},
	{"a repeated name", file("name: a, deny: true", "name: a, deny: true"), 4, "line 3 is also named"},
	{"a repeated identity", granting("azure: [{clientId: " + guidA + "}, {clientId: " + guidA + ", via: federated}]"), 3, "already has"},
	{"every namespace by label", file("name: a, match: {namespaces: ['*'], podLabels: a=b}, aws: {role: r}"), 3, "users can choose"},
	{"every namespace by service account", file("name: a, match: {namespaces: [a, '**'], serviceAccounts: b}, aws: {role: r}"), 3, "users can choose"},
	{"a service account alone", granting("aws: {role: 'app.${serviceAccount}'}"), 3, "needs ${namespace} before"},
	{"a wildcard before the namespace", granting("mayClaim: {aws: '*.${namespace}'}"), 3, "needs ${namespace} before"},
	{"a hyphen between variables", granting("aws: {role: '${namespace}-${serviceAccount}'}"), 3, "the same name"},
	{"a hyphen before a wildcard", granting("mayClaim: {aws: '${namespace}-app*'}"), 3, "the same name"},
	{"a namespace for an account", granting("mayClaim: {aws: 'arn:aws:iam::${namespace}:role/*'}"), 3, "not a role's name or ARN"},
	{"templates that collide", granting("mayClaim: {aws: ['${namespace}.*', 'k8s.${namespace}']}"), 3, "the same name"},
	{"templates that collide in another case", granting("mayClaim: {aws: ['APP-${namespace}', 'app-x-${namespace}']}"), 3, "the same name"},
	{"a name that collides with an ARN", granting("aws: {role: 'k8s.${namespace}'}, mayClaim: {aws: '" + base + "path/${namespace}.*'}"), 3, "the same name"},
	{"a template for an address", file("name: a, match: {cidrs: 10.0.0.1}, aws: {role: '${namespace}'}"), 3, "no namespace to fill"},
	{"a cap on a deny", granting("deny: true, mayClaim: {}"), 3, "could have no effect"},
	{"a fixed role by namespace label", file("name: a, match: {namespaceLabels: a=b}, aws: {role: r}"), 3, "must contain ${namespace}"},
	{"the same behind a wildcard", file("name: a, match: {namespaces: '*', namespaceLabels: a=b}, aws: {role: r}"), 3, "must contain ${namespace}"},
	{"a fixed cap by namespace label", file("name: a, match: {namespaceLabels: a=b}, mayClaim: {aws: r}"), 3, "must contain ${namespace}"},
	{"a fixed cap by pod label", file("name: a, match: {podLabels: a=b}, mayClaim: {aws: r}"), 3, "users can choose"},
	{"a path by namespace label", file("name: a, match: {namespaceLabels: a=b}, aws: {role: '${namespace}'}, allowPaths: tags"), 3, "must contain ${namespace}"},
	{"only negative labels", file("name: a, match: {namespaceLabels: 'a!=b,!c'}, aws: {role: '${namespace}'}"), 3, "without labels satisfies"},
	{"a bare template", granting("aws: {role: k8s.${namespace}}"), 3, "put quotes"},
	{"a tag directive", "%TAG ! tag:" + strings.Repeat("x", maxTagLine) + "\n---\nversion: 1", 1, "directive"},
	{"a long list in brackets", "version: 1\nrules:\n- [" + strings.Repeat("a:,", 300_000) + "a]", 3, "30000 in one"},
	{"tokens that make no value", "rules:\n- [" + strings.Repeat(`""`, 400_000), 2, "30000 in one"},
	{"a huge selector", file("name: a, deny: true, match: {podLabels: '" + strings.Repeat("a,", maxSelectorTerms+1) + "a'}"), 3, "limit of 150000 terms"},
	{"huge selectors together", file("name: a, deny: true, match: {podLabels: 'a in (" + manyValues + ")', namespaceLabels: 'b in (" + manyValues + ")'}"), 3, "limit of 150000 terms"},
	{"too many rules", "version: 1\nrules:\n" + strings.Repeat("- name: a\n", maxRules+1), maxRules + 3, "limit of 40000 rules"},
	{"a huge rule", file("name: a, allowPaths: [&p /" + strings.Repeat("a", 2000) + strings.Repeat(", *p", 1100) + "]"), 3, "this rule passes the limit"},
	{"a list that could be a key after all", "version: 1\nrules:\n- name: [x\n   a: [" + strings.Repeat("a,", 100_000), 4, "30000 in one"},
	{"a tag that looks like a key", "version: 1\nrules:\n- !a: [" + strings.Repeat("a,", 100_000), 3, "30000 in one"},
	{"a key after rules in brackets", "version: 1\nrules: []\n[" + strings.Repeat("[a],", 100_000), 3, "30000 in one"},
	{"a bad selector", file("name: a, match: {podLabels: 'a: b'}, deny: true"), 3, "not a label selector"},
	{"matchLabels", file("name: a, match: {podLabels: {matchLabels: {a: b}}}, deny: true"), 3, "not a label with one value"},
	{"a bad address", file("name: a, match: {cidrs: 192.0.2}, deny: true"), 3, "not an address"},
	{"a host with its network's length", file("name: a, match: {cidrs: 192.0.2.5/24}, deny: true"), 3, "write 192.0.2.5 or 192.0.2.0/24"},
	{"a huge file", "version: 1\n#" + strings.Repeat("x", maxFileSize), 1, "limit of 1 MiB"},
	{"deep nesting", "rules: " + strings.Repeat("[", 40) + strings.Repeat("]", 40), 1, "limit of 32 levels"},
	{"endless nesting", "rules: " + strings.Repeat("[", 20_000), 1, "limit of 32 levels"},
	{"an alias of itself", "rules: &a [*a]", 1, "limit of 32 levels"},
	{"aliases that multiply", aliasBomb(), 1, "aliases expanded"},
}

// manyValues is more than half of the terms that a file's selectors may have.
var manyValues = func() string {
	var text strings.Builder
	for i := range maxSelectorTerms/2 + 1 {
		text.WriteString(strconv.FormatInt(int64(i), 36) + ",")
	}
	return text.String() + "last"
}()

func aliasBomb() string {
	text := "[&a0 [x, x]"
	for i := range 25 {
		text += fmt.Sprintf(", &a%d [*a%d, *a%[2]d, *a%[2]d]", i+1, i)
	}
	return text + "]"
}

func TestABadFileIsRefusedWithFileLineAndCause(t *testing.T) {
	for _, c := range slices.Concat(wrongShapes, otherProblems) {
		t.Run(c.name, func(t *testing.T) {
			p, err := Parse("policy.yaml", []byte(c.text))
			var problems Problems
			if p != nil || !errors.As(err, &problems) || len(problems) != 1 {
				t.Fatalf("want one fault, got: %v", err)
			}
			if !strings.HasPrefix(err.Error(), fmt.Sprintf("policy.yaml:%d: ", c.line)) || !strings.Contains(err.Error(), c.cause) {
				t.Errorf("want line %d and %q, got: %v", c.line, c.cause, err)
			}
		})
	}
}

func TestAllProblemsAreReportedAtOnce(t *testing.T) {
	_, err := Parse("p", []byte(file("name: a, aws: {role: r}", "name: b, denny: true", "name: c, match: {cidrs: x}")))
	var problems Problems
	if !errors.As(err, &problems) || len(problems) != 3 || problems[0].Line != 3 || problems[2].Line != 5 {
		t.Errorf("got: %v", err)
	}
}

// A stored file must keep its meaning, so this tag is dropped as YAML says.
func TestATagAfterAnAnchorStillLoads(t *testing.T) {
	p, err := Parse("policy.yaml", []byte("version: 1\nrules:\n- name: a\n  deny: true\n  match:\n    podLabels: &a ! canary\n"))
	if err != nil || !strings.Contains(understood(t, p), "podLabels: canary") {
		t.Errorf("got %v, %v", p, err)
	}
}

func TestWarnings(t *testing.T) {
	deny := func(name, match string) string { return "name: " + name + ", deny: true, match: {" + match + "}" }
	for name, c := range map[string]struct{ text, want string }{
		"the node's role":                   {granting("aws: {via: node}"), `policy.yaml:3: rule "a" has via: node`},
		"the node's identities":             {granting("azure: {via: node}"), "via: node"},
		"credentials under allowPaths":      {granting("allowPaths: /metadata/identity/oauth2/token"), "never opens credentials"},
		"a path without its version":        {granting("allowPaths: /user-data"), "no cloud serves"},
		"whole paths":                       {granting("allowPaths: [/2021-01-03/user-data, /metadata/attested, /latest/meta-data/tags/instance/db-credentials]"), ""},
		"tags for an address":               {file("name: a, match: {cidrs: 10.0.0.1}, aws: {role: r, sessionTags: true}"), "change nothing"},
		"hidden by a wildcard":              {file(deny("a", "namespaces: 'ci-*'"), deny("b", "namespaces: ['ci-x*', ci-y], podLabels: a=b")), `policy.yaml:4: rule "b" never applies`},
		"hidden by a catch-all":             {file("name: a, deny: true", deny("b", "cidrs: 10.0.0.1")), "never applies"},
		"hidden by a range":                 {file(deny("a", "cidrs: 10.0.0.0/8"), deny("b", "cidrs: 10.1.0.0/16")), "never applies"},
		"hidden by fewer labels":            {file(deny("a", "podLabels: a=b"), deny("b", "podLabels: 'c,a==b'")), "never applies"},
		"a way round a deny":                {file("name: a, match: {podLabels: a=b}", "name: b, deny: true"), "escape a later deny"},
		"a rule that does nothing":          {file("name: a, match: {namespaces: a}"), "changes nothing"},
		"pods taken from an identity":       {file("name: a, match: {namespaces: 'team-*', podLabels: x}, allowPaths: tags", "name: b, match: {namespaces: team-a}, aws: {role: r}"), `policy.yaml:3: rule "a" takes pods from the later rule "b"`},
		"taken in one cloud":                {file("name: a, match: {namespaces: a}, azure: {clientId: "+guidA+"}", "name: b, match: {namespaces: [a, b]}, aws: {role: r}"), "names no aws identity"},
		"taken to another identity":         {file("name: a, match: {namespaces: a}, aws: {role: q}", "name: b, match: {namespaces: [a, b]}, aws: {role: r}"), ""},
		"labels that exclude each other":    {file("name: a, match: {namespaces: a, podLabels: x=1}, allowPaths: tags", "name: b, match: {namespaces: a, podLabels: x!=1}, aws: {role: r}"), ""},
		"patterns that exclude each other":  {file("name: a, match: {namespaces: 'a-*'}, allowPaths: tags", "name: b, match: {namespaces: 'b-*'}, aws: {role: r}"), ""},
		"a role for everyone":               {file("name: a, match: {namespaces: '*'}, aws: {role: r}"), "every namespace gets it"},
		"a path for everyone":               {file("name: a, match: {namespaces: '*'}, allowPaths: user-data"), "every namespace gets it"},
		"a template for everyone":           {file("name: a, match: {namespaces: '*'}, aws: {role: 'k8s.${namespace}'}"), ""},
		"templates that cannot collide":     {granting("mayClaim: {aws: ['a-${namespace}.*', 'b-${namespace}', 'c.${namespace}-x', 'c.${namespace}-y', '${namespace}/*']}"), ""},
		"a role that a template reaches":    {file("name: a, match: {namespaces: a}, aws: {role: K8s.admin.x}", "name: b, mayClaim: {aws: 'k8s.${namespace}.*'}"), `a namespace named "admin" can reach`},
		"a role named by the convention":    {file("name: a, match: {namespaces: a}, aws: {role: k8s.a.x}", "name: b, mayClaim: {aws: 'k8s.${namespace}.*'}"), ""},
		"a cap that reaches a role":         {file("include: a, namespaces: team, mayClaim: {aws: 'team*'}", "name: b, match: {namespaces: team-b}, aws: {role: Team-b}"), `can reach through "team*" of the include of a`},
		"a cap that reaches a cap":          {file("include: a, namespaces: a, mayClaim: {aws: 'team-*'}", "include: b, namespaces: b, mayClaim: {aws: 'team-b-*'}"), "can reach"},
		"a cap that reaches a template":     {file("include: a, namespaces: a, mayClaim: {aws: 'k8s.a*'}", "name: b, mayClaim: {aws: 'k8s.${namespace}.*'}"), "can reach"},
		"direct beside a pattern":           {granting("mayClaim: {gcp: ['*@p.iam.gserviceaccount.com', direct]}"), ""},
		"caps that keep apart":              {file("include: a, namespaces: a, mayClaim: {aws: ['a.*', 'k8s.a.*']}", "name: b, match: {namespaces: [a, b]}, aws: {role: a.x}", "name: c, mayClaim: {aws: 'k8s.${namespace}.*'}"), ""},
		"an include that may name anything": {file("include: a, namespaces: a, mayClaim: {azure: '*'}"), "the node's too"},
		"a label above a later cap":         {file("name: a, match: {namespaces: a, podLabels: x}, allowPaths: tags", "name: b, mayClaim: {}"), ""},
		"a way round a cap":                 {file("name: a, match: {namespaces: a, podLabels: x}, mayClaim: {}"), "escapes its mayClaim"},
		"an include above a deny":           {file("include: a, namespaces: 'a-*', mayClaim: {}", deny("b", "namespaces: '*-ci'")), `the include of a is above rule "b"`},
		"an include beside a deny":          {file("include: a, namespaces: 'a-*', mayClaim: {}", deny("b", "namespaces: 'ci-*'")), ""},
		"narrow before wide":                {file(deny("a", "namespaces: ci-x"), deny("b", "namespaces: 'ci-*'")), ""},
		"a narrow range before a wide":      {file(deny("a", "cidrs: 10.0.0.0/16"), deny("b", "cidrs: 10.0.0.0/8")), ""},
		"more labels before fewer":          {file(deny("a", "podLabels: 'a=b,c'"), deny("b", "podLabels: a=b")), ""},
		"an account before the rest":        {file(deny("a", "namespaces: a, serviceAccounts: b"), deny("b", "namespaces: a")), ""},
	} {
		t.Run(name, func(t *testing.T) {
			got := strings.Join(mustParse(t, c.text).Warnings(), "\n")
			if !strings.Contains(got, c.want) || c.want == "" && got != "" {
				t.Errorf("want %q, got %q", c.want, got)
			}
		})
	}
}

func TestRulesMustFitTheKindOfCaller(t *testing.T) {
	for text, want := range map[string]struct{ static, kubernetes bool }{
		file("name: a, deny: true"):                                                  {true, true},
		granting("aws: {role: r}"):                                                   {false, true},
		file("name: a, match: {podLabels: a}, deny: true"):                           {false, true},
		file("name: a, match: {cidrs: 10.0.0.1}, aws: {role: r}"):                    {true, false},
		file("name: a, match: {cidrs: 10.0.0.1}, aws: {role: r, via: web-identity}"): {false, false},
	} {
		p := mustParse(t, text)
		if static, kubernetes := p.Fits(true), p.Fits(false); (static == nil) != want.static || (kubernetes == nil) != want.kubernetes {
			t.Errorf("%s: static: %v; Kubernetes: %v", text, static, kubernetes)
		}
	}
}

func TestParseSources(t *testing.T) {
	for text, want := range map[string]string{
		"irsa,workload-identity,kube2iam,kiam": "irsa,workload-identity,kube2iam,kiam",
		"KIAM, irsa,irsa,":                     "irsa,kiam",
		"none":                                 "none",
		"":                                     `write "none"`,
		"none,irsa":                            `"none" alone`,
		"kube2aim":                             `did you mean "kube2iam"`,
	} {
		sources, err := ParseSources([]string{text})
		if err == nil && strings.Join(sources.Names(), ",") != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, %v; want %s", text, sources, err, want)
		}
	}
}

func FuzzPolicy(f *testing.F) {
	f.Add([]byte(sample(f)))
	f.Add([]byte(shared))
	f.Add([]byte(inUTF16("\ufeff"+granting("aws: {role: r}"), binary.BigEndian)))
	for _, c := range slices.Concat(wrongShapes, otherProblems) {
		if len(c.text) < 1000 {
			f.Add([]byte(c.text))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := Parse("p", data)
		if err != nil {
			requirePlainText(t, strings.ReplaceAll(err.Error(), "\n", " "))
			return
		}
		if again := mustParse(t, understood(t, p)); again.Hash() != p.Hash() {
			t.Errorf("printing changed the meaning:\n%s\n%s", understood(t, p), understood(t, again))
		}
		for _, rule := range p.rules {
			if rule.grants() && !rule.grantsOnlyTemplates() && len(rule.Match.Namespaces)+len(rule.Match.CIDRs) == 0 {
				t.Errorf("rule %q grants to anyone", rule.Name)
			}
		}
	})
}

func TestNestedContainersAloneIsARuleWithAnEffect(t *testing.T) {
	const rule = "name: builds, match: {namespaces: [ci]}"
	with, without := mustParse(t, file(rule+", nestedContainers: true")), mustParse(t, file(rule))
	if !with.rules[0].NestedContainers || with.Hash() == without.Hash() || len(with.Warnings()) > 0 {
		t.Errorf("warnings %q for:\n%s", with.Warnings(), understood(t, with))
	}
	if off := mustParse(t, file(rule+", nestedContainers: false")); off.Hash() != without.Hash() || understood(t, off) != understood(t, without) {
		t.Errorf("false differs from the default:\n%s", understood(t, off))
	}
}

// Without the check, the rule would select exactly the pods that it was meant to leave out.
func TestABareNegatedLabelIsRefusedInChartValuesToo(t *testing.T) {
	const rules = "    rules:\n    - name: a\n      deny: true\n      match:\n        podLabels: ! canary\n"
	for _, values := range []string{
		"policy:\n" + rules,
		"policyFile: |\n    version: 1\n" + rules,
		"policy: {rules: [{include: team, namespaces: a, mayClaim: {}}]}\npolicyFiles:\n  team:\n    version: 1\n" + rules,
	} {
		p, _, err := FromValues([]string{"-"}, strings.NewReader(values))
		if err == nil && len(p.Broken()) > 0 {
			err = p.Broken()
		}
		if err == nil || !strings.Contains(err.Error(), "needs quotes") {
			t.Errorf("got %v for\n%s", err, values)
		}
	}
}
