package policy

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func (c chooser) glob() string {
	var text strings.Builder
	for range 1 + c.IntN(4) {
		text.WriteString(c.of("a", "a", "b", "b", "*"))
	}
	return text.String()
}

func TestTheIndexFindsEveryGlobThatOverlaps(t *testing.T) {
	for seed := range uint64(300) {
		c := chooser{rand.New(rand.NewPCG(seed, 3))}
		var globs []entry
		for at := range 30 {
			globs = append(globs, entry{c.glob(), at})
		}
		index := newGlobIndex(globs)
		for range 30 {
			wanted := c.glob()
			found := index.find([]string{wanted}).positions()
			for _, glob := range globs {
				if globsOverlap(glob.text, wanted) && !slices.Contains(found, glob.at) {
					t.Fatalf("seed %d: %q does not find %q", seed, wanted, glob.text)
				}
			}
		}
	}
}

// A rule that the index missed would give its pods a later rule's identity.
func TestTheIndexChangesNoDecisionAndNoWarning(t *testing.T) {
	for seed := range uint64(50) {
		c := chooser{rand.New(rand.NewPCG(seed, 4))}
		rules := func(static bool) (list []string) {
			for i := range 40 {
				match := "namespaces: '" + c.of(c.of(someNamespaces...), "a"+c.glob(), c.glob()+"b") + "'" +
					c.of("", ", serviceAccounts: ['"+c.glob()+"', k]") + c.of("", ", podLabels: x=1", ", podLabels: 'x in (1,2)'", ", podLabels: x!=1", ", podLabels: z=2", ", podLabels: y", ", podLabels: '!x,z'") +
					c.of("", "", ", namespaceLabels: y=1", ", namespaceLabels: y=2")
				if static {
					match = fmt.Sprintf("cidrs: [10.%d.0.0/%s, '2001:db8:%d::/48']", 4*c.IntN(8), c.of("14", "16", "32"), c.IntN(9))
				}
				list = append(list, fmt.Sprintf("name: r%d, match: {%s}, %s", i, match, c.of("deny: true", "aws: {role: r}", "azure: {clientId: "+guidA+"}", "deny: false")))
			}
			return list
		}
		files := pairs{MainKey: file(slices.Insert(rules(seed%5 == 0), 20, "include: team, namespaces: 'a*', mayClaim: {aws: r, azure: "+guidA+"}")...), "team": file(rules(false)...)}
		indexed, plain := fromFiles(t, files), fromFiles(t, files)
		clear(plain.index[:])
		clear(plain.rules[20].included.index[:])
		if got, want := indexed.Warnings(), plain.Warnings(); !slices.Equal(got, want) {
			t.Fatalf("seed %d: got %q, want %q", seed, got, want)
		}
		for range 50 {
			address := c.of("10.%d.0.0", "::ffff:10.%d.0.1", "2001:db8:%d::1")
			for _, caller := range []Caller{c.pod(c.of(someNamespaces...), []string{"r"}), host(fmt.Sprintf(address, c.IntN(32)))} {
				if got, want := indexed.Decide(caller, onAWS), plain.Decide(caller, onAWS); !reflect.DeepEqual(got, want) {
					t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
				}
			}
		}
	}
}

func TestALongCapAllowsWhatOneOfItsPatternsAllows(t *testing.T) {
	for seed := range uint64(200) {
		c := chooser{rand.New(rand.NewPCG(seed, 6))}
		path := func() string { return c.of("", "", "k/", "a/k/", strings.Repeat("k/", 10)) }
		var patterns []string
		for range 20 {
			patterns = append(patterns, "'"+c.of("", base)+path()+c.of("a", "b")+c.glob()+"'")
		}
		text := file("name: a, mayClaim: {aws: " + commas(patterns) + "}")
		indexed, plain, env := mustParse(t, text), mustParse(t, text), onAWS
		plain.rules[0].capIndexes = nil
		env.BaseRoleARN += path()
		for range 50 {
			caller := asking("a", "a", c.of("", base)+path()+strings.ReplaceAll(c.glob(), "*", "ab"))
			if got, want := indexed.Decide(caller, env), plain.Decide(caller, env); !reflect.DeepEqual(got, want) {
				t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
			}
		}
	}
}
