package scenarios

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/reports"
)

// fullPipe is a log whose reader has stopped reading.
func fullPipe(t *testing.T) (reader, writer *os.File) {
	t.Helper()
	reader, writer, err := os.Pipe()
	networkMust(t, err)
	t.Cleanup(func() { _, _ = reader.Close(), writer.Close() })
	size, err := unix.FcntlInt(writer.Fd(), unix.F_SETPIPE_SZ, 1)
	networkMust(t, err)
	_, err = writer.WriteString(strings.Repeat("\n", size))
	networkMust(t, err)
	return reader, writer
}

// eachBrokenLog runs a test with each way in which a log's reader can fail.
func eachBrokenLog(t *testing.T, test func(*testing.T, *os.File)) {
	for name, gone := range map[string]bool{"stalled": false, "gone": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			reader, writer := fullPipe(t)
			if gone {
				networkMust(t, reader.Close())
			}
			test(t, writer)
		})
	}
}

func TestNoRequestRepairReloadOrExitWaitsOnTheLog(t *testing.T) {
	t.Parallel()
	eachBrokenLog(t, func(t *testing.T, log *os.File) {
		l := lab.NewAWS(t, "payments", "reports")
		pod := l.AddPod("payments")
		proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod), Output: log})

		if role := l.RoleOf(pod); role != "payments" {
			t.Errorf("the pod got %s", role)
		}
		for repairs := range 2 {
			l.Node.EditRules((*nftables.Conn).FlushRuleset)
			awaitMetric(t, proxy, float64(repairs+1), "imds_proxy_intercept_repairs_total")
		}
		if !reports.Show(t, l.Lab).Installed {
			t.Error("the rules are not back")
		}
		l.SetPolicy(lab.Policy(pod.Rule("aws: {role: reports}")))
		awaitRole(t, pod, "reports")
		proxy.Stop()

		if code := l.LaunchProxy(lab.ProxyConfig{Policy: misspelt(pod), Output: log}).Wait(); code != 1 {
			t.Errorf("a start that fails ended with %d", code)
		}
	})
}

func TestASidecarDoesNotWaitOnItsLog(t *testing.T) {
	t.Parallel()
	eachBrokenLog(t, func(t *testing.T, log *os.File) {
		l := lab.NewAzure(t, "web")
		pod := l.AddPod("web")
		sidecar := pod.Command(lab.ProxyPath, "sidecar", "--azure-client-id="+lab.ClientID("web"))
		sidecar.Stderr = log
		sidecar.Env = append(sidecar.Env, "AZURE_SDK_GO_LOGGING=all") // which writes to standard error itself
		networkMust(t, sidecar.Start())
		pod.Command(lab.ProxyPath, "sidecar", "--wait").MustOutput()

		pod.Read(lab.SidecarURL+lab.AzureTokenPath, lab.AzureHeader)

		networkMust(t, sidecar.Process.Signal(syscall.SIGTERM))
		networkMust(t, sidecar.Wait())
	})
}

func TestLostLogLinesAreCountedAndStatedOnceTheLogFlows(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	pod := l.AddPod("payments")
	// A named pipe, unlike the other kind, can get a new reader.
	path := filepath.Join(l.Dir, "log")
	networkMust(t, syscall.Mkfifo(path, 0o600))
	openReader := func() *os.File {
		reader, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
		networkMust(t, err)
		t.Cleanup(func() { _ = reader.Close() })
		return reader
	}
	first := openReader()
	writer, err := os.OpenFile(path, os.O_WRONLY, 0)
	networkMust(t, errors.Join(err, first.Close()))
	defer writer.Close()
	proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod), Output: writer})
	l.RoleOf(pod)
	awaitMetric(t, proxy, 3, "imds_proxy_log_lines_lost_total")

	reader := openReader()
	networkMust(t, reader.SetReadDeadline(time.Now().Add(lab.Patience)))
	var line struct {
		Logger, Msg string
		Count       float64
	}
	networkMust(t, json.NewDecoder(reader).Decode(&line))
	if lost := proxy.Metric("imds_proxy_log_lines_lost_total"); line.Logger != "audit" || line.Msg != "log lines lost" || line.Count != lost {
		t.Errorf("%v lines were lost, and the log goes on with %+v", lost, line)
	}
}

func TestAPodThatAsksInTurnForManyTokensCannotFillTheLogOrHideAnIdentity(t *testing.T) {
	t.Parallel()
	l := lab.NewAzure(t, "first", "second")
	// Tokens that other pods of the same identity fetched are cached for the noisy pod too.
	var pods []*lab.Pod
	var rules []string
	for i := range 14 {
		pods = append(pods, l.AddPod(fmt.Sprint("pod-", i)))
		rules = append(rules, pods[i].Rule(fmt.Sprintf("azure: [{clientId: %s}, {clientId: %s}]", lab.ClientID("first"), lab.ClientID("second"))))
	}
	proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.Policy(rules...)})
	const tokens, rounds = 65, 5 // a pod's journal remembers 64
	path := func(i int) string {
		return fmt.Sprint(lab.AzureTokenPath, "/", i%tokens, "&client_id=", lab.ClientID("first"))
	}
	pod, others := pods[0], pods[1:]
	for i := range tokens {
		others[i%len(others)].Read(path(i), lab.AzureHeader)
	}

	began := time.Now()
	for i := range tokens * rounds {
		pod.Read(path(i), lab.AzureHeader)
	}
	pod.Read(lab.AzureTokenPath+"&client_id="+lab.ClientID("second"), lab.AzureHeader)
	leftOut := proxy.Metric("imds_proxy_log_lines_left_out_total")
	proxy.Stop()

	proxy.WaitLog("credential served", lab.ClientID("second"))
	took, lines := time.Since(began), strings.Count(proxy.Log(), `"address":"`+pod.IPv4.String()+`"`)
	if float64(lines) >= 2*max(took.Seconds(), 5) || leftOut+float64(lines) < tokens*rounds {
		t.Fatalf("in %v, the pod caused %d lines, and %v were left out", took, lines, leftOut)
	}
	proxy.WaitLog("log lines left out", `"`+pod.IPv4.String()+`"`)
}
