package lab

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// AdminURL is the proxy's default admin port, as the node sees it.
const AdminURL = "http://127.0.0.1:9169"

// ProxyConfig says how to run "imds-proxy serve". The lab sets its state
// directory, its --netns-dir, its instance, the cloud's endpoints and --callers static.
type ProxyConfig struct {
	// Policy is written to the lab's policy file. Without it, the proxy gets
	// the file that is already there, if any.
	Policy string
	// Flags and Env come after the lab's own, and so win.
	Flags, Env []string
	// LogFile, if set, gets a copy of the log.
	LogFile string
	// Output, if set, gets the log in the lab's place.
	Output *os.File
	// Binary, if set, is run in place of [ProxyPath].
	Binary string
}

// Proxy is a process of the real binary on the node.
type Proxy struct {
	// Instance is its --instance.
	Instance string

	lab         *Lab
	binary      string
	cmd         *Cmd
	log         Transcript
	exited      chan struct{}
	succeedsOne bool // another proxy was running when it started
}

// StartProxy starts a proxy and waits until it is ready. One that starts
// beside another takes over from it.
func (l *Lab) StartProxy(config ProxyConfig) *Proxy {
	l.t.Helper()
	p := l.LaunchProxy(config)
	p.WaitReady()
	return p
}

// LaunchProxy starts a proxy and waits for nothing.
func (l *Lab) LaunchProxy(config ProxyConfig) *Proxy {
	l.t.Helper()
	if config.Policy != "" {
		l.SetPolicy(config.Policy)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	p := &Proxy{
		Instance: fmt.Sprintf("proxy-%d", len(l.proxies)+1), lab: l, exited: make(chan struct{}),
		binary:      cmp.Or(config.Binary, ProxyPath),
		succeedsOne: slices.ContainsFunc(l.proxies, (*Proxy).Running),
	}
	args := []string{"serve", "--callers=static", "--instance=" + p.Instance}
	if _, err := os.Stat(l.PolicyFile); err == nil {
		args = append(args, "--policy="+l.PolicyFile)
	}
	p.cmd = l.command(p.binary, slices.Concat(args, l.ProxyFlags, config.Flags)...)
	p.cmd.Env = slices.Concat(p.cmd.Env, l.ProxyEnv, config.Env)
	p.cmd.Stdout = &p.log
	if config.LogFile != "" {
		file, err := os.Create(config.LogFile)
		must(l.t, err, "make the log file")
		l.t.Cleanup(func() { file.Close() })
		p.cmd.Stdout = io.MultiWriter(&p.log, file)
	}
	if config.Output != nil {
		p.cmd.Stdout = config.Output
	}
	p.cmd.Stderr = p.cmd.Stdout
	must(l.t, p.cmd.Start(), "start the proxy")
	l.proxies = append(l.proxies, p)
	go func() {
		_ = p.cmd.Wait()
		close(p.exited)
	}()
	l.t.Cleanup(func() {
		p.Kill()
		if l.t.Failed() && p.isRecent() {
			l.t.Logf("the log of %s ends:\n%s", p.Instance, p.logTail())
		}
	})
	return p
}

// CLI returns an imds-proxy command on the node, such as "status", that knows
// the lab's state directory and pods.
func (l *Lab) CLI(args ...string) *Cmd { return l.command(ProxyPath, args...) }

func (l *Lab) command(binary string, args ...string) *Cmd {
	cmd := l.Node.Command(binary, args...)
	cmd.Env = append(cmd.Env, "IMDS_PROXY_STATE_DIR="+l.StateDir)
	if binary == ProxyPath { // the released binary has no such setting
		cmd.Env = append(cmd.Env, "IMDS_PROXY_NETNS_DIR="+l.NetnsDir)
	}
	return cmd
}

// isRecent keeps a test of hundreds of restarts from printing every log.
func (p *Proxy) isRecent() bool {
	p.lab.mu.Lock()
	defer p.lab.mu.Unlock()
	return len(p.lab.proxies)-slices.Index(p.lab.proxies, p) <= 3
}

func (p *Proxy) logTail() string {
	count := 5 // under a command's error
	if testing.Testing() {
		count = 30
	}
	lines := strings.Split(strings.TrimSpace(p.Log()), "\n")
	return strings.Join(lines[max(0, len(lines)-count):], "\n")
}

// WaitReady waits until this process, and no other, answers pods.
func (p *Proxy) WaitReady() {
	p.lab.t.Helper()
	Eventually(p.lab.t, func() error {
		if !p.Running() {
			p.lab.t.Fatalf("%s ended before it was ready: %v", p.Instance, p.cmd.ProcessState)
		}
		return p.CheckReady()
	})
}

// CheckReady says why the proxy is not ready.
func (p *Proxy) CheckReady() error {
	if !p.succeedsOne && !slices.ContainsFunc(p.cmd.Args, func(arg string) bool { return strings.HasPrefix(arg, "--admin-listen") }) {
		reply, err := p.lab.Node.Try(context.Background(), http.MethodGet, AdminURL+"/readyz")
		if err == nil && reply.Status != http.StatusOK {
			return fmt.Errorf("%s is not ready: %v", p.Instance, reply)
		}
		return err
	}
	if out, err := p.lab.command(p.binary, "ready", "--instance="+p.Instance).CombinedOutput(); err != nil {
		return fmt.Errorf("%s is not ready: %w: %s", p.Instance, err, out)
	}
	return nil
}

// PID is the proxy's process id in the lab.
func (p *Proxy) PID() int { return p.cmd.Process.Pid }

// Running reports whether the process has yet to end.
func (p *Proxy) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends a signal and waits for nothing.
func (p *Proxy) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Pause sends SIGSTOP, and waits until the process has stopped. SIGCONT resumes it.
func (p *Proxy) Pause() {
	p.lab.t.Helper()
	p.Signal(syscall.SIGSTOP)
	var info unix.Siginfo
	must(p.lab.t, unix.Waitid(unix.P_PID, p.PID(), &info, unix.WSTOPPED, nil), "pause "+p.Instance)
}

// Wait waits for the process to end, and returns its exit code.
func (p *Proxy) Wait() int {
	p.lab.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(Patience):
		p.lab.t.Fatalf("%s is still running after %v", p.Instance, Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM, after which the proxy must exit with 0.
func (p *Proxy) Stop() {
	p.lab.t.Helper()
	p.Signal(syscall.SIGTERM)
	if p.Wait() != 0 {
		p.lab.t.Fatalf("after SIGTERM, %s ended with %v", p.Instance, p.cmd.ProcessState)
	}
}

// Kill sends SIGKILL, and waits until the process is gone.
func (p *Proxy) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Log is all that the proxy has printed.
func (p *Proxy) Log() string { return p.log.String() }

// WaitLog waits for a line of the log that holds all the parts, and returns it.
func (p *Proxy) WaitLog(parts ...string) (found string) {
	p.lab.t.Helper()
	Eventually(p.lab.t, func() error {
		for found = range strings.Lines(p.Log()) {
			if containsAll(found, parts) {
				return nil
			}
		}
		return fmt.Errorf("%s logged no line with %q", p.Instance, parts)
	})
	return found
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}
