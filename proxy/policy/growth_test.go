package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

// growingPolicies make policies of different shapes, for n teams or n rules.
var growingPolicies = map[string]func(n int) pairs{
	"team files": func(n int) pairs {
		files := pairs{MainKey: file(numbered(n, "include: t#, namespaces: [team-#, 'team-#-*'], mayClaim: {aws: 'team-#.*', gcp: '*@p#.iam.gserviceaccount.com'}")...)}
		for i := range n {
			files[fmt.Sprint("t", i)] = file(numbered(3, fmt.Sprintf("name: r#, match: {serviceAccounts: app-#}, aws: {role: 'team-%d.${namespace}.r#'}", i))...)
		}
		return files
	},
	"rules by namespace": func(n int) pairs { return pairs{MainKey: manyRules(n)} },
	"rules by label": func(n int) pairs {
		return pairs{MainKey: oneTeam, "team": file(numbered(n, "name: r#, match: {podLabels: app=app-#}, aws: {role: r#}")...)}
	},
	"caps with wildcards": func(n int) pairs {
		return pairs{MainKey: file(numbered(n, "name: r#, match: {namespaces: '*-#'}, mayClaim: {aws: '"+base+"team-#/*'}")...)}
	},
	"templates with long paths": func(n int) pairs {
		return pairs{MainKey: oneTeam, "team": longPaths(n/2, "PATH/a#.${namespace}", "PATH/b#.${namespace}")}
	},
	"a long selector with aliases": func(n int) pairs {
		first := "name: a, deny: true, match: {podLabels: &s '" + strings.Join(numbered(10*n, "k#"), ",") + "'}"
		return pairs{MainKey: oneTeam, "team": file(append([]string{first}, numbered(50, "name: r#, deny: true, match: {serviceAccounts: a#, podLabels: *s}")...)...)}
	},
}

// BenchmarkGrowth runs each job at a usual size and at ten times it. No job should then take much more
// than ten times as long.
func BenchmarkGrowth(b *testing.B) {
	for _, name := range slices.Sorted(maps.Keys(growingPolicies)) {
		for _, n := range []int{100, 1000} {
			files := growingPolicies[name](n)
			p := fromFiles(b, files)
			if len(p.Broken()) > 0 {
				b.Fatal(p.Broken())
			}
			var callers []Caller
			for _, i := range numbered(n, "#") {
				callers = append(callers, pod("team-"+i, "app-1", nil), pod("team", "app-1", pairs{"app": "app-" + i}))
			}
			run := func(job string, do func()) {
				b.Run(fmt.Sprintf("%s/%s/%d", job, name, n), func(b *testing.B) {
					for b.Loop() {
						do()
					}
				})
			}
			run("load", func() { fromFiles(b, files) })
			run("warnings", func() { p.Warnings() })
			run("explain", func() { p.Explain(callers[len(callers)-1], onAWS) })
			run("decide for every pod", func() {
				for _, caller := range callers {
					p.Decide(caller, onAWS)
				}
			})
		}
	}
}
