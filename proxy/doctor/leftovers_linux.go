package doctor

import (
	"bufio"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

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
			if !fw.reaches(c) {
				continue
			}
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

// oldToolsListening looks for the old tools' default ports, on any address. It does not
// connect to them, since a port may belong to an unrelated program.
func oldToolsListening() (evidence []string) {
	listening := listeningPorts()
	for _, tool := range []struct {
		port uint64
		name string
	}{{8181, "kube2iam and kiam"}, {3100, "kiam"}, {2579, "aad-pod-identity"}} {
		if listening[tool.port] {
			evidence = append(evidence, fmt.Sprintf("a process listens on port %d, the usual port of %s", tool.port, tool.name))
		}
	}
	return evidence
}

func listeningPorts() map[uint64]bool {
	const listenState = "0A"
	ports := map[uint64]bool{}
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		file, err := os.Open(name)
		if err != nil {
			continue // a kernel may have no IPv6
		}
		lines := bufio.NewScanner(file)
		lines.Scan() // the heading
		for lines.Scan() {
			// The kernel lists the listeners first, and a busy node has very many other sockets.
			fields := strings.Fields(lines.Text())
			if len(fields) < 4 || fields[3] != listenState {
				break
			}
			_, hex, _ := strings.Cut(fields[1], ":")
			port, _ := strconv.ParseUint(hex, 16, 16) // zero is no tool's port
			ports[port] = true
		}
		file.Close()
	}
	return ports
}
