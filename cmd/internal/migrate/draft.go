package migrate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// draft is a policy that is being edited, with the files that it includes.
type draft struct {
	rules []policy.Rule
	files map[string]policy.Document
}

func (d *draft) load() (*policy.Policy, error) {
	data := map[string][]byte{}
	var err error
	for name, document := range d.files {
		if data[name], err = document.YAML(); err != nil {
			return nil, err
		}
	}
	if data[policy.MainKey], err = (policy.Document{Version: policy.Version, Rules: d.rules}).YAML(); err != nil {
		return nil, err
	}
	return policy.FromConfigMap("policy", data)
}

func load(rules ...policy.Rule) (*policy.Policy, error) { return (&draft{rules: rules}).load() }

// insert adds a rule under a name that no other has.
func (d *draft) insert(at int, rule policy.Rule) {
	name := rule.Name[:min(len(rule.Name), 100)]
	rule.Name = name
	for n := 2; d.index(rule.Name) >= 0; n++ {
		rule.Name = fmt.Sprint(name, "_", n) // no Kubernetes name has an underscore
	}
	d.rules = slices.Insert(d.rules, at, rule)
}

func (d *draft) index(name string) int {
	return slices.IndexFunc(d.rules, func(r policy.Rule) bool { return r.Name == name })
}

// allowNesting sets nestedContainers for a pod, and changes nobody's identity. The key
// costs every pod of its rule some speed, so a rule for whole namespaces gets a narrower
// copy. Other rules do not, since a copy that names a namespace could escape a later mayClaim.
func (d *draft) allowNesting(p *pod, rule policy.Rule) {
	at, m := d.index(rule.Name), rule.Match
	switch {
	case rule.Name == "":
		at = len(d.rules)
	case at < 0:
		file, name, _ := strings.Cut(rule.Name, "/")
		rules := d.files[file].Rules
		rules[slices.IndexFunc(rules, func(r policy.Rule) bool { return r.Name == name })].NestedContainers = true
		return
	case len(m.ServiceAccounts) > 0 || m.PodLabels != "" || m.NamespaceLabels != "":
		d.rules[at].NestedContainers = true
		return
	}
	rule.Name, rule.NestedContainers = p.Namespace()+"-"+p.ServiceAccount()+"-nested", true
	rule.Match = policy.Match{Namespaces: []string{p.Namespace()}, ServiceAccounts: []string{p.ServiceAccount()}}
	d.insert(at, rule)
}

// finish adds what follows from serving a request inside its pod, where no NetworkPolicy
// sees it and a nested container does not reach it, and puts the policy in the report.
func (c *cluster) finish(r *Report, base *policy.Policy, hasIdentity func(*pod) bool) error {
	d := &draft{base.Document().Rules, base.Included()}
	deny, err := c.denyRules(d.rules)
	if err != nil {
		return err
	}
	for i, rule := range deny {
		d.insert(i, rule)
	}
	r.PrivilegedPods = []string{}
	done := map[[3]string]bool{}
	for _, p := range c.Pods {
		if !isPrivileged(p) || blocker(c.named, p) != nil || !hasIdentity(p) {
			continue
		}
		rule, _ := base.RuleOf(c.Caller(p))
		if rule.NestedContainers {
			continue
		}
		r.PrivilegedPods = append(r.PrivilegedPods, p.Name())
		if key := [3]string{rule.Name, p.Namespace(), p.ServiceAccount()}; !done[key] {
			done[key] = true
			d.allowNesting(p, rule)
		}
	}
	final, err := d.load()
	if err != nil {
		return fmt.Errorf("the rules for NetworkPolicies and privileged pods make no valid policy:\n%w", err)
	}
	r.Values.Policy, r.Values.PolicyFiles = final.Document(), final.Included()
	r.NetworkPolicies, r.DefaultDeny = c.networkPolicies, c.defaultDenies(hasIdentity)
	for _, path := range c.unread {
		c.note("NOT CHECKED: this user may not list %s.", path)
	}
	r.Notes = append(r.Notes, c.notes...)
	return nil
}

// isPrivileged reports whether the pod could run a container engine with a bridge of its own.
func isPrivileged(p *pod) bool {
	return !p.Spec.HostNetwork &&
		slices.ContainsFunc(slices.Concat(p.Spec.Containers, p.Spec.InitContainers), func(c inventory.Container) bool { return c.SecurityContext.Privileged })
}
