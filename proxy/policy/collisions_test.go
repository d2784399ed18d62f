package policy

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// longPaths makes a file of templates with long paths, half of them ARNs.
func longPaths(n int, arn, short string) string {
	path := strings.Repeat("a/", 240)
	return file(slices.Concat(
		numbered(n/2, "name: a#, match: {serviceAccounts: a#}, aws: {role: '"+base+strings.Replace(arn, "PATH/", path, 1)+"'}"),
		numbered(n/2, "name: b#, match: {serviceAccounts: b#}, aws: {role: '"+strings.Replace(short, "PATH/", path, 1)+"'}"))...)
}

var oneTeam = file("include: team, namespaces: team, mayClaim: {aws: 'arn:*'}")

func TestTemplatesCollideIfTheyDoUnderAnyBaseARN(t *testing.T) {
	c, collisions := chooser{rand.New(rand.NewPCG(1, 5))}, 0
	name := func() string {
		return c.of("", base, base+"k/", base+"a/k/") + c.of("", "k/", "k.", "A-") + varNamespace + c.of("", "-a", "/k", "/*", ".*", "/"+varNamespace, "/k/"+varServiceAccount)
	}
	plainly := func(a, b string) bool {
		beforeA, afterA := templateHead(a)
		beforeB, afterB := templateHead(b)
		return (beforeA != beforeB || afterA != afterB) && shapesOverlap(shape(a), shape(b))
	}
	for range 20_000 {
		pair := templates([]*Rule{{MayClaim: MayClaim{"aws": {name(), name()}}}}, &awsCloud)
		a, b := pair[0], pair[len(pair)-1]
		want := withAnyBase(a.name, b.name, plainly)
		if got := (&fileReader{effortLeft: math.MaxInt}).collide(a, b); got != want {
			t.Fatalf("%s and %s: got %t", a.name, b.name, got)
		}
		if want {
			collisions++
		}
	}
	if collisions < 1000 {
		t.Errorf("only %d pairs collided", collisions)
	}
}

func TestTheMostTemplatesWithTheLongestPathsLoad(t *testing.T) {
	for arn, short := range (pairs{
		"PATH/${namespace}.a#":                   "PATH/${namespace}.b#",
		"PATH/a#.${namespace}":                   "PATH/b#.${namespace}",
		"PATH/a#.${namespace}.${serviceAccount}": "b#/PATH/${namespace}.${serviceAccount}",
	}) {
		if p := fromFiles(t, pairs{MainKey: oneTeam, "team": longPaths(maxTemplates, arn, short)}); p.Len() != maxTemplates {
			t.Errorf("%s and %s: %v", arn, short, p.Broken())
		}
	}
}

func TestTemplatesThatAreMadeToBeSlowMeetALimit(t *testing.T) {
	load := func(n int) Problems {
		text := longPaths(n, "PATH/${namespace}.a#.${serviceAccount}", "${namespace}/PATH/b#_${serviceAccount}")
		return fromFiles(t, pairs{MainKey: oneTeam, "team": text}).Broken()
	}
	if problems := load(120); len(problems) > 0 {
		t.Error(problems)
	}
	if problems := load(maxTemplates); len(problems) != 1 || !strings.Contains(problems[0].Cause, "limit on the work") {
		t.Error(problems)
	}
}

func TestTheCapHoldsWhereLoadingGivesUpOnIt(t *testing.T) {
	p := fromFiles(t, pairs{
		MainKey: file("include: team, mayClaim: {aws: '${namespace}.*'}, namespaces: " + commas(numbered(64, "t#"))),
		"team":  file(numbered(20, "name: r#, match: {serviceAccounts: a#}, aws: {role: '"+base+strings.Repeat("a/", 240)+"other.admin'}")...),
	})
	if got := outcome(p.Decide(pod("t1", "a19", nil), onAWS)); got != "no_consent" {
		t.Error(got)
	}
}
