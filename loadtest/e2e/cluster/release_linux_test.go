//go:build e2e

package cluster

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

// Package release tests the other platforms, with programs that compile quickly.
func TestThePackagedChartRunsThePushedImage(t *testing.T) {
	c := shared.For(t)
	const version = "1.2.3-test"
	root, err := lab.ModuleRoot()
	if err != nil {
		t.Fatal(err)
	}
	registry, dist := node.StartRegistry(t, c.Node), t.TempDir()
	guide := c.Guide("docs/chart.md")
	guide.Env = append(guide.Env, "REGISTRY="+registry+"/team", "VERSION="+version, "PLATFORMS=linux/"+runtime.GOARCH, "DIST="+dist)
	build := guide.Block("make image")
	build.Dir = root
	build.MustOutput()

	unpack := c.Command("sh", "-ec", "sha256sum --check --quiet checksums.txt; tar -xzf imds-proxy_"+version+"_linux_"+runtime.GOARCH+".tar.gz")
	unpack.Dir = dist
	unpack.MustOutput()
	wantText(t, "the archive's program", c.Command(filepath.Join(dist, "imds-proxy"), "version").MustOutput(), version)
	plugin := c.Command("kubectl", "imds-proxy", "version")
	plugin.Env = append(plugin.Env, "PATH="+dist+":"+os.Getenv("PATH"))
	wantText(t, "the archive's plugin", plugin.MustOutput(), version)
	wantText(t, "the SBOM", c.Command("sh", "-c", `jq -r '.components[].name' "$0"/*.cdx.json`, dist).MustOutput(), "go.uber.org/zap", "k8s.io/cli-runtime")

	// With no tag given, the chart must find the image by its own version.
	install := c.HelmOf(filepath.Join(dist, "imds-proxy-"+version+".tgz"), "upgrade --install --force-conflicts", roleRules(c, "shipped"), withCheck,
		"image: {repository: '"+registry+"/team/imds-proxy', tag: '', pullPolicy: IfNotPresent}")
	install.MustOutput()
	c.AwaitRollout()
	wantText(t, "the image's program", c.InProxy("version").MustOutput(), version)
	c.Eventually(hasRole(c, c.StartPod(node.NewPod("shipped", "app")), "shipped"))
}
