package doctor

import (
	"bufio"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/providers"
)

// aadChain is where aad-pod-identity keeps its rule.
const aadChain = "aad-metadata"

// A leftover is another tool's rule that redirects the metadata address.
type leftover struct {
	table *table
	chain string
	// number is the rule's position in the chain, from 1.
	number int
	handle uint64
}

func checkLeftovers(n *node) finding {
	fw, err := n.firewall()
	if err != nil {
		return notChecked("%v", err)
	}
	rules, err := findLeftovers(fw)
	if err != nil {
		return notChecked("%v", err)
	}
	var evidence, fix []string
	// Deleting from the end keeps the other rules' numbers.
	for _, l := range slices.Backward(rules) {
		evidence, fix = append(evidence, l.String()), append(fix, l.deletion())
	}
	listening := oldToolsListening()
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
		return passed("a rule that is not ours redirects the metadata address, as --intercept none needs").WithEvidence(evidence...)
	case state != nil && state.Installed:
		f = warning("an older rule redirects the metadata address; the fence comes first, but that rule takes over if the fence is removed")
	case len(listening) > 0:
		f = warning("an older metadata proxy gets pods' requests; imds-proxy will come first once installed")
	default:
		f = warning("an older rule redirects the metadata address, and nothing listens on the usual ports: pods are probably refused")
	}
	return f.WithEvidence(evidence...).WithEvidence(listening...).WithFix(fix...)
}

// findLeftovers reads only the chains that the older tools write to. The other
// chains hold kube-proxy's thousands of rules.
func findLeftovers(fw firewall) (leftovers []leftover, err error) {
	for _, t := range fw.tables {
		for _, hook := range t.hooks {
			if !hook.nat || hook.number != unix.NF_INET_PRE_ROUTING {
				continue
			}
			for chains := []string{hook.chain}; len(chains) > 0; chains = chains[1:] {
				rules, err := t.rules(chains[0])
				if err != nil {
					return nil, fmt.Errorf("read %s: %w", t, err)
				}
				for i, r := range rules {
					if r.jumpsTo == aadChain && !slices.Contains(chains, aadChain) {
						chains = append(chains, aadChain)
					} else if r.matchesMetadata && r.redirects {
						leftovers = append(leftovers, leftover{t, chains[0], i + 1, r.handle})
					}
				}
			}
		}
	}
	return leftovers, nil
}

func (l leftover) String() string {
	tool := "as kube2iam and kiam do"
	if l.chain == aadChain {
		tool = "for aad-pod-identity"
	}
	return fmt.Sprintf("%s, rule %d of chain %s, redirects it %s", l.table, l.number, l.chain, tool)
}

func (l leftover) deletion() string {
	if command := l.table.command(); command != "nft" {
		return fmt.Sprintf("%s -t %s -D %s %d", command, l.table.name, providers.ShellQuote(l.chain), l.number)
	}
	return fmt.Sprintf("nft delete rule %s %s %s handle %d", familyNames[l.table.family], providers.ShellQuote(l.table.name), providers.ShellQuote(l.chain), l.handle)
}

// oldToolsListening looks for the older tools' default ports, without connecting to them.
func oldToolsListening() (evidence []string) {
	// /proc gives ports in hexadecimal.
	ports := map[string]string{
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
			if _, port, _ := strings.Cut(fields[1], ":"); ports[port] != "" {
				evidence = append(evidence, "a process listens on port "+ports[port])
				delete(ports, port)
			}
		}
		file.Close()
	}
	return evidence
}
