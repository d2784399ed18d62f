package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// PolicyOf is the policy whose one rule grant fills in, checked as a file's would be.
func PolicyOf(grant func(*policy.Rule)) (*policy.Policy, error) {
	// The rule names the AWS session, and a pod's host name is its own name.
	host, _ := os.Hostname()
	rule := policy.Rule{Name: cmp.Or(host, "sidecar"), Match: policy.Match{CIDRs: []string{pod.Addr.String()}}}
	grant(&rule)
	text, err := policy.Document{Version: policy.Version, Rules: []policy.Rule{rule}}.YAML()
	if err != nil {
		return nil, err
	}
	parsed, err := policy.Parse("flags", text)
	if faults, ok := errors.AsType[policy.Faults](err); ok {
		var causes []error
		for _, fault := range faults {
			causes = append(causes, fmt.Errorf("in the identity's flags: %s", fault.Cause))
		}
		return nil, errors.Join(causes...)
	}
	return parsed, err
}

// CloudsOf names the clouds in which a policy gives the pod an identity.
func CloudsOf(p *policy.Policy) ([]providers.CloudName, error) {
	rule, ok := p.RuleOf(pod)
	if !ok {
		return nil, fmt.Errorf("no rule of the policy matches a sidecar's only caller; give one match: {cidrs: [%s]}", pod.Addr)
	}
	return rule.Clouds(), nil
}

// serves checks that each identity of the pod has the source that it needs. A
// policy with no rule for the pod passes: that may be how the identity is revoked.
func (c *SidecarConfig) serves(p *policy.Policy) error {
	rule, _ := p.RuleOf(pod)
	faults := []error{c.Flags.Check(rule)}
	for _, id := range rule.Identities(c.Cloud.Name) {
		switch exchanged := policy.ExchangesToken(id.Via); {
		case exchanged && !c.HasProof:
			flags := append([]string{"token-file"}, c.Flags.ProofFlags...)
			faults = append(faults, fmt.Errorf("rule %q: via: %s needs --%s", rule.Name, id.Via, strings.Join(flags, " or --")))
		case !exchanged && c.Provider.Upstream == nil:
			faults = append(faults, fmt.Errorf("rule %q: via: %s needs the metadata service; give --upstream, which a token, secret or certificate file otherwise turns off", rule.Name, id.Via))
		}
	}
	return errors.Join(faults...)
}
