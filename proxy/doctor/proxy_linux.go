package doctor

import (
	"errors"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const findProxy = "kubectl -n kube-system get pods -o wide | grep imds-proxy   # or: systemctl status imds-proxy"

func checkProxy(n *node) finding {
	switch {
	case n.Proxy == nil && !n.closed():
		return found(NotChecked, "%v", n.ProxyError)
	case n.Proxy == nil && errors.Is(n.ProxyError, report.ErrNotRunning):
		return found(Failure, "the fence is in place and no proxy is running, so pods get nothing").because(n.ProxyError.Error()).fix(
			"# Start the proxy, or give doctor its --state-dir. 'imds-proxy intercept remove' opens the real service to pods.", findProxy)
	case n.Proxy == nil:
		return found(Failure, "the proxy does not answer on its control socket").because(n.ProxyError.Error()).fix(findProxy)
	case !n.Proxy.Ready:
		return found(Failure, "the proxy runs, but is not ready").because(n.Proxy.Waiting...).fix("imds-proxy status")
	}
	return found(OK, "imds-proxy %s is ready", n.Proxy.Version)
}
