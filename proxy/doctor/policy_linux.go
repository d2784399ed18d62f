package doctor

import "strings"

func checkPolicy(n *node) finding {
	if n.Proxy == nil {
		return found(NotChecked, "no proxy is running; 'imds-proxy check FILE' checks a policy")
	}
	const fix = "# Correct the policy; the proxy loads it by itself. 'imds-proxy check FILE' finds such faults beforehand."
	policy := n.Proxy.Policy
	faults := strings.Split(strings.TrimSpace(policy.Rejected), "\n")
	switch {
	case policy.Rejected != "" && policy.Hash == "":
		return found(Failure, "the policy from %s was rejected, and there is no earlier one", policy.Source).because(faults...).fix(fix)
	case policy.Rejected != "":
		return found(Failure, "the newest policy from %s was rejected: an earlier one is in force, until the proxy restarts", policy.Source).
			because(faults...).fix(fix)
	case policy.Broken != "":
		return found(Failure, "files that %s includes have faults, so the pods that they touch are refused", policy.Source).
			because(strings.Split(strings.TrimSpace(policy.Broken), "\n")...).fix(fix)
	case policy.Hash == "":
		return found(NotChecked, "the policy from %s has not been read yet", policy.Source)
	}
	return found(OK, "%s is in force, with hash %s", policy.Source, policy.Hash)
}
