package node

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// guideShell stops at the first failure. Its helm reads the lab's values before
// the command's own, so that the command can stay as it is written.
const guideShell = `set -euo pipefail
helm() {
  case $1 in
  install | upgrade | template) command helm "$1" --values "$IMDS_LAB_VALUES" "${@:2}" ;;
  *) command helm "$@" ;;
  esac
}
`

// Guide runs the commands of a page of the manual as they are written there.
// They run in an empty directory that has the source tree's deploy, with
// REGISTRY leading to the lab's image.
//
//	g := c.Guide("docs/migrate.md", "NODE", node.Name)
//	g.WriteFile("values.yaml", values)
//	out := g.Block("helm install").MustOutput()
//	err := g.Command("kubectl label").Run()
type Guide struct {
	*Page
	// Dir is the commands' working directory.
	Dir string
	// Env is added to the commands' environment.
	Env []string

	c *Cluster
}

// Guide reads a page as [ReadPage] does.
func (c *Cluster) Guide(page string, placeholders ...string) *Guide {
	c.t.Helper()
	root, err := lab.ModuleRoot()
	c.must(err, "find the chart")
	g := &Guide{Page: ReadPage(c.t, page, placeholders...), c: c, Env: []string{"REGISTRY=" + filepath.Dir(ProxyRepository)}}
	g.Dir, err = os.MkdirTemp(c.lab.Dir, "guide-")
	c.must(err, "make a directory for "+page)
	c.must(os.Symlink(filepath.Join(root, "deploy"), filepath.Join(g.Dir, "deploy")), "link the chart")
	return g
}

// Block returns a shell for the one code block that has the words in it.
func (g *Guide) Block(words string) *lab.Cmd {
	g.c.t.Helper()
	return g.shell(g.Text(words))
}

// Command returns a shell for the one command that has the words in it.
func (g *Guide) Command(words string) *lab.Cmd {
	g.c.t.Helper()
	return g.shell(g.command(words))
}

// WriteFile writes a file under Dir.
func (g *Guide) WriteFile(name, text string) {
	g.c.t.Helper()
	g.c.lab.WriteFile(filepath.Join(filepath.Base(g.Dir), name), text)
}

func (g *Guide) shell(script string) *lab.Cmd {
	cmd := g.c.Command("bash", "-c", guideShell+script)
	cmd.Dir = g.Dir
	cmd.Env = slices.Concat(cmd.Env, g.Env, []string{
		"IMDS_LAB_VALUES=" + g.c.lab.WriteFile("lab-values.yaml", g.c.labValues()),
		"PATH=" + filepath.Dir(lab.ProxyPath) + ":" + os.Getenv("PATH"),
	})
	return cmd
}
