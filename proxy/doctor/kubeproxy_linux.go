package doctor

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/proxy/internal/ruleset"
)

const kubeProxyURL = "http://127.0.0.1:10249"

// kubeProxy is what kube-proxy does, whatever it was told.
type kubeProxy struct {
	// said is the mode that its own port reports.
	said string
	// marks are what each mode left in the kernel.
	marks []modeMark
}

type modeMark struct{ mode, backend, evidence string }

func (n *node) findKubeProxy() kubeProxy {
	k := kubeProxy{marks: n.kubeProxyMarks()}
	if reply, err := n.get(kubeProxyURL+"/proxyMode", false); err == nil && reply.status == http.StatusOK && len(reply.body) < 32 {
		k.said = strings.TrimSpace(string(reply.body))
	}
	return k
}

func (n *node) kubeProxyMarks() (marks []modeMark) {
	// A fact that cannot be read leaves no mark.
	links, _ := n.network()
	fw, _ := n.firewall()
	if links.has("kube-ipvs0") {
		marks = append(marks, modeMark{mode: "ipvs", evidence: "the link kube-ipvs0 exists"})
	}
	if i := slices.IndexFunc(fw.tables, func(t *ruleset.Table) bool { return t.Name == "kube-proxy" }); i >= 0 {
		marks = append(marks, modeMark{mode: "nftables", evidence: fmt.Sprintf("%s exists", fw.tables[i])})
	}
	// IPVS mode has KUBE-SERVICES too, but not this chain.
	for _, t := range fw.hasRule("filter", "INPUT", jumpsTo("KUBE-EXTERNAL-SERVICES")) {
		_, backend, _ := strings.Cut(t.Command(), "-")
		mark := modeMark{"iptables", backend, fmt.Sprintf("%s jumps to KUBE-EXTERNAL-SERVICES", t)}
		if !slices.ContainsFunc(marks, func(m modeMark) bool { return m.mode == mark.mode && m.backend == mark.backend }) {
			marks = append(marks, mark)
		}
	}
	return marks
}

func (m modeMark) String() string {
	if m.backend == "" {
		return m.mode + " mode"
	}
	return fmt.Sprintf("%s mode (%s back end)", m.mode, m.backend)
}

func checkKubeProxy(n *node) finding {
	k := n.kubeProxy()
	var evidence, modes []string
	running := modeMark{mode: k.said}
	if k.said != "" {
		evidence = append(evidence, fmt.Sprintf("%s/proxyMode says %s", kubeProxyURL, k.said))
	}
	for _, m := range k.marks {
		evidence, modes = append(evidence, m.evidence), append(modes, m.String())
	}
	own := slices.DeleteFunc(slices.Clone(k.marks), func(m modeMark) bool { return k.said != "" && m.mode != k.said })
	if len(own) == 1 {
		running = own[0]
	}
	const harmless = "interception works beside any mode"
	var f finding
	switch flag := kubeProxyFlag(); {
	case len(evidence) == 0:
		if _, err := n.firewall(); err != nil {
			return found(NotChecked, "%v", err)
		}
		return found(OK, "no kube-proxy runs here")
	case len(k.marks) > 1 || len(own) < len(k.marks):
		lead := "it left rules"
		if k.said != "" {
			lead = fmt.Sprintf("it runs in %s, but the kernel holds rules", running)
		}
		f = found(Warning, "%s of %s; %s", lead, strings.Join(modes, " and "), harmless).
			fix("# Stale rules can break Services. Reboot the node, or stop kube-proxy and run:", "kube-proxy --cleanup")
	case flag != "" && flag != running.mode:
		f = found(Warning, "it runs in %s, though its flags say --proxy-mode=%s; %s", running, flag, harmless).
			fix("# With --config, kube-proxy ignores its flags. The mode is in that file:", "kubectl -n kube-system edit configmap kube-proxy")
	case k.said == "":
		f = found(OK, "its rules are those of %s; %s", running, harmless).because(kubeProxyURL + " does not answer")
	default:
		f = found(OK, "it runs in %s; %s", running, harmless)
	}
	return f.because(evidence...)
}

// kubeProxyFlag returns kube-proxy's --proxy-mode. Inside a pod it sees no such process.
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
