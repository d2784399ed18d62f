// Package doctor checks a node for what keeps pods from their identities. It
// changes nothing, prints nothing, and needs no program but itself.
package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Config says how the proxy runs on this node, or would.
type Config struct {
	// Proxy is nil if none answers; ProxyError then says why.
	Proxy      *report.Status
	ProxyError error
	// Explain asks that proxy about NAMESPACE/POD or an address.
	Explain func(ctx context.Context, target string) (*report.Explanation, error)

	// Clouds are the candidates for the node's cloud, and Federated those that are served beside it.
	Clouds, Federated providers.Clouds
	// AllClouds has every cloud, since a running proxy may serve others than the flags say.
	AllClouds providers.Clouds
	// Provider has no upstream on a node that is in no cloud.
	Provider providers.Config

	// Intercept is false with --intercept none.
	Intercept bool
	// NetnsDirs are the folders in which the runtime mounts network namespaces.
	NetnsDirs []string

	StaticCallers                     bool
	Kubeconfig, NodeName, CNICacheDir string
}

// The results, under short names.
const (
	OK         = report.OK
	Warning    = report.Warning
	Failure    = report.Failure
	NotChecked = report.NotChecked
)

// Finding is what one check found.
type Finding = report.Finding

// finding is a Finding that a check is still putting together.
type finding report.Finding

func found(result report.Result, format string, args ...any) finding {
	return finding{Result: result, Summary: fmt.Sprintf(format, args...)}
}

func (f finding) because(evidence ...string) finding {
	f.Evidence = append(f.Evidence, evidence...)
	return f
}

func (f finding) fix(lines ...string) finding {
	f.Fix = append(f.Fix, lines...)
	return f
}

// quote makes a name from the node or the cluster one word of a shell command.
func quote(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_./:=@"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// helmSet is the command that changes chart values.
func helmSet(values ...string) string {
	return "helm upgrade imds-proxy deploy/helm/imds-proxy -n kube-system --reuse-values --set " + strings.Join(values, " --set ")
}
