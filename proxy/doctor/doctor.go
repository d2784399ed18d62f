// Package doctor checks a node for problems that keep pods from getting their identities.
// It changes nothing, prints nothing, and runs no other program.
package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// Config says how the proxy runs on this node, or how it would run.
type Config struct {
	// Proxy is the running proxy's status. If no proxy answers it is nil, and ProxyError says why.
	Proxy      *report.Status
	ProxyError error
	// Explain asks that proxy about NAMESPACE/POD or an address.
	Explain func(ctx context.Context, target string) (*report.Explanation, error)

	// Clouds are the candidates for the home cloud, and Federated are the federated clouds.
	Clouds, Federated providers.Clouds
	// AllClouds has every cloud, since a running proxy may serve clouds that the flags do not name.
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

type finding = report.Finding

func found(result report.Result, format string, args ...any) finding {
	return finding{Result: result, Summary: fmt.Sprintf(format, args...)}
}

func passed(format string, args ...any) finding     { return found(report.OK, format, args...) }
func warning(format string, args ...any) finding    { return found(report.Warning, format, args...) }
func failure(format string, args ...any) finding    { return found(report.Failure, format, args...) }
func notChecked(format string, args ...any) finding { return found(report.NotChecked, format, args...) }

// helmSet returns the command that changes chart values.
func helmSet(values ...string) string {
	return "helm upgrade imds-proxy deploy/helm/imds-proxy -n kube-system --reuse-values --set " + strings.Join(values, " --set ")
}
