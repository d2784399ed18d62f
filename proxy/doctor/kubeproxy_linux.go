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
	inKernel, evidence, err := n.kubeProxyModesInKernel()
	var running string
	if reply, err := n.get(kubeProxyURL+"/proxyMode", false); err == nil && reply.status == http.StatusOK && len(reply.body) < 32 {
		running = strings.TrimSpace(string(reply.body)) + " mode"
		evidence = append(evidence, fmt.Sprintf("%s/proxyMode says %s", kubeProxyURL, running))
	}
	if len(inKernel) == 1 && running != "" && strings.HasPrefix(inKernel[0], running) {
		running = inKernel[0]
	}
	rules := strings.Join(inKernel, " and ")
	cleanup := []string{"# Stale rules do not harm imds-proxy, but can break Services. Reboot the node, or stop kube-proxy and run:", "kube-proxy --cleanup"}
	var f finding
	switch flag := kubeProxyFlag(); {
	case len(evidence) == 0 && err != nil:
		f = notChecked("%v", err)
	case len(evidence) == 0:
		f = passed("no kube-proxy runs here")
	case running == "" && len(inKernel) > 1:
		f = warning("it left rules of %s", rules).WithFix(cleanup...)
	case running == "":
		f = passed("its rules are those of %s", rules).WithEvidence(kubeProxyURL + " does not answer")
	case rules != "" && rules != running:
		f = warning("it runs in %s, but the kernel holds rules of %s", running, rules).WithFix(cleanup...)
	case !strings.HasPrefix(running, flag):
		f = warning("it runs in %s, though its flags say --proxy-mode=%s; imds-proxy works with either", running, flag).
			WithFix("# With --config, kube-proxy ignores its flags. The mode is in that file:", "kubectl -n kube-system edit configmap kube-proxy")
	default:
		f = passed("it runs in %s; imds-proxy works with any mode", running)
	}
	return f.WithEvidence(evidence...)
}

// kubeProxyModesInKernel describes each mode that has rules in the kernel. A description starts with the mode's name.
func (n *node) kubeProxyModesInKernel() (modes, evidence []string, err error) {
	add := func(mode, sign string) {
		if !slices.Contains(modes, mode) {
			modes, evidence = append(modes, mode), append(evidence, sign+" exists")
		}
	}
	if linkNamed("kube-ipvs0") != nil {
		add("ipvs mode", "the link kube-ipvs0")
	}
	fw, err := n.firewall()
	for _, c := range fw.chains {
		if c.table == "kube-proxy" {
			add("nftables mode", c.String())
		} else if c.name == kubeProxyChain {
			add(fmt.Sprintf("iptables mode (%s back end)", c.backend()), c.String())
		}
	}
	return modes, evidence, err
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
