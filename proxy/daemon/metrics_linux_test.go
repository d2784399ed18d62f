package daemon

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"
	"gotest.tools/v3/golden"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// The daemon is made and never run, so it touches neither network nor kernel.
func TestMetricsKeepTheirNamesAndTheManualListsThem(t *testing.T) {
	dir := t.TempDir()
	kubeconfig := filepath.Join(dir, "kubeconfig")
	if err := os.WriteFile(kubeconfig, []byte(`{current-context: c, contexts: [{name: c, context: {cluster: c}}],
		clusters: [{name: c, cluster: {server: "http://127.0.0.1:1"}}]}`), 0o600); err != nil {
		t.Fatal(err)
	}
	d, err := New(Config{
		Intercept: true, UplinkGuard: true, Logger: zap.NewNop(), LostLogLines: func() uint64 { return 0 },
		Kubernetes: &KubernetesConfig{Kubeconfig: kubeconfig, NodeName: "n1", CNICacheDir: dir},
	})
	if err != nil {
		t.Fatal(err)
	}
	must(t, d.assemble())
	d.fence.findings.Store(&[]report.Finding{{Check: "rules"}})

	if problems, err := testutil.GatherAndLint(d.registry); err != nil || len(problems) > 0 {
		t.Errorf("against Prometheus' conventions: %v, %v", problems, err)
	}
	families, err := d.registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var names, table strings.Builder
	table.WriteString("\n| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n")
	for _, family := range families {
		if !strings.HasPrefix(family.GetName(), "imds_proxy_") {
			continue
		}
		var labels []string
		for _, label := range family.Metric[0].Label {
			labels = append(labels, label.GetName())
		}
		kind := strings.ToLower(family.GetType().String())
		fmt.Fprintf(&names, "%s{%s} %s\n", family.GetName(), strings.Join(labels, ","), kind)
		fmt.Fprintf(&table, "| `%s` | %s | %s | %s |\n", family.GetName(), kind, strings.Join(labels, ", "), family.GetHelp())
	}
	golden.Assert(t, names.String(), "metrics.txt")
	const page, mark = "../../../docs/metrics.md", "<!-- generated -->\n" // the path starts in testdata
	handwritten, _, _ := strings.Cut(string(golden.Get(t, page)), mark)
	golden.Assert(t, handwritten+mark+table.String(), page)
}
