package doctor

import (
	"errors"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

const findProxy = "kubectl -n kube-system get pods -o wide | grep imds-proxy   # or: systemctl status imds-proxy"

func checkProxy(n *node) finding {
	switch {
	case n.Proxy == nil && !n.isFenced():
		return notChecked("%v", n.ProxyError)
	case n.Proxy == nil && errors.Is(n.ProxyError, report.ErrNotRunning):
		return failure("the fence is in place and no proxy is running, so pods get nothing").WithEvidence(n.ProxyError.Error()).WithFix(
			"# Start the proxy, or give doctor its --state-dir. 'imds-proxy intercept remove' opens the real service to pods.", findProxy)
	case n.Proxy == nil:
		return failure("the proxy does not answer on its control socket").WithEvidence(n.ProxyError.Error()).WithFix(findProxy)
	case !n.Proxy.Ready:
		return failure("the proxy runs, but is not ready").WithEvidence(n.Proxy.Waiting...).WithFix("imds-proxy status")
	}
	return passed("imds-proxy %s is ready", n.Proxy.Version)
}

func checkPolicy(n *node) finding {
	if n.Proxy == nil {
		return notChecked("no proxy is running; 'imds-proxy check FILE' checks a policy")
	}
	const fix = "# Correct the policy; the proxy loads it by itself. 'imds-proxy check FILE' finds such errors beforehand."
	policy := n.Proxy.Policy
	problems := strings.Split(strings.TrimSpace(policy.Rejected), "\n")
	switch {
	case policy.Rejected != "" && policy.Hash == "":
		return failure("the policy from %s was rejected, and there is no earlier one", policy.Source).WithEvidence(problems...).WithFix(fix)
	case policy.Rejected != "":
		return failure("the newest policy from %s was rejected: an earlier one is in force, until the proxy restarts", policy.Source).
			WithEvidence(problems...).WithFix(fix)
	case policy.Broken != "":
		return failure("files that %s includes have errors, so the pods that they touch are refused", policy.Source).
			WithEvidence(strings.Split(strings.TrimSpace(policy.Broken), "\n")...).WithFix(fix)
	case policy.Hash == "":
		return notChecked("the policy from %s has not been read yet", policy.Source)
	}
	return passed("%s is in force, with hash %s", policy.Source, policy.Hash)
}
