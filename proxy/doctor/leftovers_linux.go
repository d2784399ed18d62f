package doctor

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/internal/ruleset"
)

// aadChain is where aad-pod-identity keeps its rule.
const aadChain = "aad-metadata"

// leftover is somebody else's rule that redirects the metadata address.
type leftover struct {
	table *ruleset.Table
	rule  ruleset.Rule
	// number is its place in its chain, from 1.
	number int
}

func checkLeftovers(n *node) finding {
	fw, err := n.firewall()
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	rules, err := findLeftovers(fw)
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	var evidence, fix []string
	// Deleting from the end keeps the other rules' numbers.
	for _, l := range slices.Backward(rules) {
		evidence, fix = append(evidence, l.String()), append(fix, l.deletion())
	}
	listening := peersListening()
	ours, _ := n.fence() // the rules check reports the error
	var f finding
	switch {
	case len(rules) == 0 && len(listening) == 0:
		return fw.clean("no rule or port of kube2iam, kiam or aad-pod-identity")
	case len(rules) == 0:
		f = found(Warning, "an older metadata proxy may still run, and pods can call its port directly").fix("# If it is one, remove its DaemonSet.")
	case !n.Intercept:
		return found(OK, "a rule that is not ours redirects the metadata address, as --intercept none needs").because(evidence...)
	case ours != nil && ours.Installed:
		f = found(Warning, "an older rule redirects the metadata address; the fence comes first, but that rule takes over if the fence is removed")
	case len(listening) > 0:
		f = found(Warning, "an older metadata proxy gets pods' requests; imds-proxy will come first once installed")
	default:
		f = found(Warning, "an older rule redirects the metadata address, and nothing listens on the usual ports: pods are probably refused")
	}
	return f.because(evidence...).because(listening...).fix(fix...)
}

func findLeftovers(fw firewall) (rules []leftover, err error) {
	for _, t := range fw.tables {
		for _, hook := range t.Hooks {
			if !hook.NAT || hook.Number != *nftables.ChainHookPrerouting {
				continue
			}
			// Other chains hold kube-proxy's thousands of rules, and no peer's.
			for chains := []string{hook.Chain}; len(chains) > 0; chains = chains[1:] {
				number := 0
				err := t.Rules(chains[0], func(r ruleset.Rule) {
					number++
					if jumpsTo(aadChain)(r) && !slices.Contains(chains, aadChain) {
						chains = append(chains, aadChain)
					} else if redirectsMetadata(r) {
						rules = append(rules, leftover{t, r, number})
					}
				})
				if err != nil {
					return nil, fmt.Errorf("read %s: %w", t, err)
				}
			}
		}
	}
	return rules, nil
}

func jumpsTo(chain string) func(ruleset.Rule) bool {
	return func(r ruleset.Rule) bool {
		return slices.ContainsFunc(r.Exprs, func(e expr.Any) bool {
			verdict, ok := e.(*expr.Verdict)
			return ok && verdict.Chain == chain
		})
	}
}

func redirectsMetadata(r ruleset.Rule) bool {
	var named, redirects bool
	for _, e := range r.Exprs {
		switch e := e.(type) {
		case *expr.Cmp:
			for _, m := range providers.MetadataAddrs() {
				named = named || e.Op == expr.CmpOpEq && bytes.Equal(e.Data, m.AsSlice())
			}
		case *expr.NAT:
			redirects = true
		case *ruleset.Opaque:
			redirects = redirects || e.Name == "redir"
		case *ruleset.Extension:
			redirects = redirects || e.Name == "DNAT" || e.Name == "REDIRECT"
		}
	}
	return named && redirects
}

func (l leftover) String() string {
	owner := "as kube2iam and kiam do"
	if l.rule.Chain == aadChain {
		owner = "for aad-pod-identity"
	}
	return fmt.Sprintf("%s, rule %d of chain %s, redirects it %s", l.table, l.number, l.rule.Chain, owner)
}

func (l leftover) deletion() string {
	if command := l.table.Command(); command != "nft" {
		return fmt.Sprintf("%s -t %s -D %s %d", command, l.table.Name, quote(l.rule.Chain), l.number)
	}
	return fmt.Sprintf("nft delete rule %s %s %s handle %d", l.table.FamilyName(), quote(l.table.Name), quote(l.rule.Chain), l.rule.Handle)
}

// peersListening looks for the peers' default ports, without connecting to them.
func peersListening() (evidence []string) {
	peers := map[string]string{
		"1FF5": "8181, as kube2iam and kiam do",
		"0C1C": "3100, as kiam does",
		"0A13": "2579, as aad-pod-identity does",
	}
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		file, err := os.Open(name)
		if err != nil {
			continue
		}
		lines := bufio.NewScanner(file)
		// Past the heading, listening sockets (state 0A) come first.
		for lines.Scan(); lines.Scan(); {
			fields := strings.Fields(lines.Text())
			if len(fields) < 4 || fields[3] != "0A" {
				break
			}
			if _, port, _ := strings.Cut(fields[1], ":"); peers[port] != "" {
				evidence = append(evidence, "a process listens on port "+peers[port])
				delete(peers, port)
			}
		}
		file.Close()
	}
	return evidence
}
