// Package docs holds the manual, and the tests that keep it linked.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	repository = os.DirFS("..")

	codeBlock = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	codeSpan  = regexp.MustCompile("`[^`\n]*`")
	heading   = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	link      = regexp.MustCompile(`(?m)(?:\]\(|^\[[^\]]+\]: +)([^)\s]+)`)
	// A mention may follow "../", but not another directory, as it would in a URL.
	mention     = regexp.MustCompile(`(?:^|[^\w/-]|\.\./)(docs/[\w./-]+\.(?:md|json)(?:#[\w-]+)?)`)
	punctuation = regexp.MustCompile(`[^\pL\pN _-]`)
)

func read(t *testing.T, name string) string {
	t.Helper()
	text, err := fs.ReadFile(repository, name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// sources lists the repository's files, without what git and the build write.
func sources(t *testing.T) []string {
	t.Helper()
	var names []string
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.Contains([]string{".git", "bin", "dist", "node_modules"}, entry.Name()):
			return fs.SkipDir
		case entry.Type().IsRegular():
			names = append(names, name)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return names
}

func pages(t *testing.T) []string {
	t.Helper()
	return slices.DeleteFunc(sources(t), func(name string) bool {
		return name != "README.md" && (!strings.HasPrefix(name, "docs/") || path.Ext(name) != ".md")
	})
}

// links returns a page's links into the repository, as paths from its root.
func links(t *testing.T, page string) []string {
	t.Helper()
	var targets []string
	prose := codeSpan.ReplaceAllString(codeBlock.ReplaceAllString(read(t, page), ""), "code")
	for _, match := range link.FindAllStringSubmatch(prose, -1) {
		switch target := match[1]; {
		case strings.HasPrefix(target, "#"):
			targets = append(targets, page+target)
		case !strings.Contains(target, "://"):
			targets = append(targets, path.Join(path.Dir(page), target))
		}
	}
	return targets
}

// follow fails unless the target's file exists, and has a heading that GitHub
// would give the target's anchor.
func follow(t *testing.T, from, target string) {
	t.Helper()
	name, anchor, _ := strings.Cut(target, "#")
	if _, err := fs.Stat(repository, name); err != nil {
		t.Errorf("%s refers to %s, which does not exist", from, name)
		return
	}
	if anchor == "" {
		return
	}
	for _, match := range heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(read(t, name), ""), -1) {
		if anchor == strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-") {
			return
		}
	}
	t.Errorf("%s refers to %s, and that page has no such heading", from, target)
}

func TestEveryLinkAndMentionOfAPageLeadsSomewhere(t *testing.T) {
	for _, name := range sources(t) {
		if path.Ext(name) == ".md" {
			for _, target := range links(t, name) {
				follow(t, name, target)
			}
		}
		for _, match := range mention.FindAllStringSubmatch(read(t, name), -1) {
			follow(t, name, match[1])
		}
	}
}

// Installed alerts, units, binaries and editors go on naming these after the
// repository's own copies have changed.
func TestPathsThatReleasesPrintStay(t *testing.T) {
	for _, name := range strings.Fields("hosts.md migrate-node-identity.md networks.md policy.schema.json runbook.md sidecar.md") {
		follow(t, "a release", "docs/"+name)
	}
}

func TestTheIndexListsEveryPage(t *testing.T) {
	const index = "docs/README.md"
	listed := links(t, index)
	for _, page := range pages(t) {
		if path.Base(page) != "README.md" && !slices.Contains(listed, page) {
			t.Errorf("%s does not link to %s", index, page)
		}
	}
}

func TestTheArchitectureNamesOnlyCodeThatExists(t *testing.T) {
	var code strings.Builder
	for _, name := range sources(t) {
		if strings.HasPrefix(name, "proxy/") && strings.HasSuffix(name, ".go") {
			code.WriteString(read(t, name))
		}
	}
	method := regexp.MustCompile(`^(\w+)\.(\w+)$`)
	folder := regexp.MustCompile(`^(cmd|proxy|providers|internal)/[a-z_./-]+$`)
	notMethods := regexp.MustCompile(`^providers\.|\.(lock|sock|key|json|go)$`)
	for _, span := range codeSpan.FindAllString(read(t, "docs/architecture.md"), -1) {
		name := strings.Trim(span, "`")
		if parts := method.FindStringSubmatch(name); parts != nil && !notMethods.MatchString(name) {
			if !strings.Contains(code.String(), "*"+parts[1]+") "+parts[2]+"(") {
				t.Errorf("there is no method %s", name)
			}
		} else if _, err := fs.Stat(repository, name); err != nil && folder.MatchString(name) {
			t.Error(err)
		}
	}
}
