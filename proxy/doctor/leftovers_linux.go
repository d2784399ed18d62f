package doctor

import (
	"fmt"
	"slices"

	"github.com/google/nftables"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
)

// checkLeftovers looks for the rules and ports of kube2iam, kiam and aad-pod-identity.
func checkLeftovers(n *node) finding {
	fw, err := n.firewall()
	if err != nil {
		return notChecked("%v", err)
	}
	var rules, fix []string
	for _, c := range fw.chains {
		tool := "as kube2iam and kiam do"
		if c.name == aadChain {
			tool = "for aad-pod-identity"
		}
		// Deleting from the end keeps the other rules' numbers.
		for i, r := range slices.Backward(c.rules) {
			if r.matchesMetadata && r.redirects {
				rules = append(rules, fmt.Sprintf("rule %d in %s redirects it, %s", i+1, c, tool))
				fix = append(fix, deleteCommand(c, i))
			}
		}
	}
	listening := n.oldToolsListening()
	state, _ := n.fence() // the rules check reports the error
	const nothingFound = "no rule or port of kube2iam, kiam or aad-pod-identity"
	var f finding
	switch {
	case len(rules) == 0 && len(listening) == 0 && len(fw.unread) > 0:
		return notChecked("some rules could not be read; in the rest, " + nothingFound).WithEvidence(fw.unread...)
	case len(rules) == 0 && len(listening) == 0:
		return passed(nothingFound)
	case len(rules) == 0:
		f = warning("an older metadata proxy may still run, and pods can call its port directly").WithFix("# If it is one, remove its DaemonSet.")
	case !n.Intercept:
		return passed("a rule that is not ours redirects the metadata address, as --intercept none needs").WithEvidence(rules...)
	case state != nil && state.Installed:
		f = warning("an older rule redirects the metadata address; the fence comes first, but that rule takes over if the fence is removed")
	case len(listening) > 0:
		f = warning("an older metadata proxy gets pods' requests; imds-proxy will come first once installed")
	default:
		f = warning("an older rule redirects the metadata address, and nothing listens on the usual ports: pods are probably refused")
	}
	return f.WithEvidence(rules...).WithEvidence(listening...).WithFix(fix...)
}

// deleteCommand returns the command that deletes the rule at an index. It uses iptables
// for a chain that iptables made, because the node may not have nft.
func deleteCommand(c chain, index int) string {
	if c.family == nftables.TableFamilyIPv4 && c.table == "nat" && (c.name == "PREROUTING" || c.name == aadChain) {
		return fmt.Sprintf("iptables-%s -t nat -D %s %d", c.backend(), c.name, index+1)
	}
	return fmt.Sprintf("nft delete rule %s %s %s handle %d", fence.FamilyName(c.family), providers.ShellQuote(c.table), providers.ShellQuote(c.name), c.rules[index].handle)
}

// oldToolsListening tries the old tools' default ports. It sends them no data.
func (n *node) oldToolsListening() (evidence []string) {
	for _, tool := range []struct{ port, name string }{{"8181", "kube2iam and kiam"}, {"3100", "kiam"}, {"2579", "aad-pod-identity"}} {
		if conn, err := n.dial("127.0.0.1:" + tool.port); err == nil {
			conn.Close()
			evidence = append(evidence, fmt.Sprintf("a process listens on port %s, the usual port of %s", tool.port, tool.name))
		}
	}
	return evidence
}
