package doctor

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const kubeProxyURL = "http://127.0.0.1:10249"

// checkKubeProxy finds the mode that kube-proxy really runs in, whatever it was told.
func checkKubeProxy(n *node) finding {
	marks, reported := n.kubeProxyMarks(), n.askKubeProxyMode()
	var evidence, modes []string
	running := modeMark{mode: reported}
	if reported != "" {
		evidence = append(evidence, fmt.Sprintf("%s/proxyMode says %s", kubeProxyURL, reported))
	}
	for _, m := range marks {
		evidence, modes = append(evidence, m.evidence), append(modes, m.String())
	}
	current := slices.DeleteFunc(slices.Clone(marks), func(m modeMark) bool { return reported != "" && m.mode != reported })
	if len(current) == 1 {
		running = current[0]
	}
	const harmless = "interception works beside any mode"
	var f finding
	switch flag := kubeProxyFlag(); {
	case len(evidence) == 0:
		if _, err := n.firewall(); err != nil {
			return notChecked("%v", err)
		}
		return passed("no kube-proxy runs here")
	case len(marks) > 1 || len(current) < len(marks):
		lead := "it left rules"
		if reported != "" {
			lead = fmt.Sprintf("it runs in %s, but the kernel holds rules", running)
		}
		f = warning("%s of %s; %s", lead, strings.Join(modes, " and "), harmless).
			WithFix("# Stale rules can break Services. Reboot the node, or stop kube-proxy and run:", "kube-proxy --cleanup")
	case flag != "" && flag != running.mode:
		f = warning("it runs in %s, though its flags say --proxy-mode=%s; %s", running, flag, harmless).
			WithFix("# With --config, kube-proxy ignores its flags. The mode is in that file:", "kubectl -n kube-system edit configmap kube-proxy")
	case reported == "":
		f = passed("its rules are those of %s; %s", running, harmless).WithEvidence(kubeProxyURL + " does not answer")
	default:
		f = passed("it runs in %s; %s", running, harmless)
	}
	return f.WithEvidence(evidence...)
}

// A modeMark is a sign in the kernel that kube-proxy has run in some mode.
type modeMark struct{ mode, backend, evidence string }

func (m modeMark) String() string {
	if m.backend == "" {
		return m.mode + " mode"
	}
	return fmt.Sprintf("%s mode (%s back end)", m.mode, m.backend)
}

// askKubeProxyMode returns the mode that kube-proxy's own port reports, or "".
func (n *node) askKubeProxyMode() string {
	reply, err := n.get(kubeProxyURL+"/proxyMode", false)
	if err != nil || reply.status != http.StatusOK || len(reply.body) >= 32 {
		return ""
	}
	return strings.TrimSpace(string(reply.body))
}

func (n *node) kubeProxyMarks() (marks []modeMark) {
	// A fact that cannot be read leaves no mark.
	links, _ := n.network()
	fw, _ := n.firewall()
	if links.has("kube-ipvs0") {
		marks = append(marks, modeMark{mode: "ipvs", evidence: "the link kube-ipvs0 exists"})
	}
	if i := slices.IndexFunc(fw.tables, func(t *table) bool { return t.name == "kube-proxy" }); i >= 0 {
		marks = append(marks, modeMark{mode: "nftables", evidence: fmt.Sprintf("%s exists", fw.tables[i])})
	}
	// IPVS mode has KUBE-SERVICES too, but not this chain.
	for _, t := range fw.tablesWithRule("filter", "INPUT", func(r rule) bool { return r.jumpsTo == "KUBE-EXTERNAL-SERVICES" }) {
		_, backend, _ := strings.Cut(t.command(), "-")
		mark := modeMark{"iptables", backend, fmt.Sprintf("%s jumps to KUBE-EXTERNAL-SERVICES", t)}
		if !slices.ContainsFunc(marks, func(m modeMark) bool { return m.mode == mark.mode && m.backend == mark.backend }) {
			marks = append(marks, mark)
		}
	}
	return marks
}

// kubeProxyFlag returns kube-proxy's --proxy-mode. Inside a pod it cannot see that process, and returns "".
func kubeProxyFlag() string {
	// Each network namespace has its own net/dev, which unlike ns/net anyone may look at.
	ours, _ := os.Stat("/proc/self/net/dev")
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline") // the pattern is well formed
	for _, file := range files {
		line, _ := os.ReadFile(file) // the process may have ended
		if !bytes.Contains(line, []byte("--proxy-mode")) {
			continue
		}
		words := strings.FieldsFunc(string(line), func(r rune) bool { return r == 0 || r == '=' })
		// A node that runs clusters in containers has other nodes' processes too.
		theirs, _ := os.Stat(filepath.Join(filepath.Dir(file), "net/dev"))
		if i := slices.Index(words, "--proxy-mode"); filepath.Base(words[0]) == "kube-proxy" && os.SameFile(theirs, ours) && i > 0 && i+1 < len(words) {
			return words[i+1]
		}
	}
	return ""
}
