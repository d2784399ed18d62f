package lab

import (
	"bytes"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const nobody = 65534

// Cmd is an [exec.Cmd] that starts in a namespace and is killed when the test
// ends. Its Env is filled in: append to it.
type Cmd struct {
	*exec.Cmd
	namespace *Namespace
}

// Command returns a command to run in the namespace. The name "imds-proxy"
// stands for the binary under test.
func (n *Namespace) Command(name string, args ...string) *Cmd {
	if name == "imds-proxy" {
		name = ProxyPath
	}
	cmd := exec.Command(name, args...)
	cmd.Env = os.Environ()
	cmd.SysProcAttr = &syscall.SysProcAttr{}
	cmd.WaitDelay = 5 * time.Second // for children that outlive it and hold its output open
	return &Cmd{Cmd: cmd, namespace: n}
}

// Unprivileged makes the command run as a user who is not root and has no
// capabilities. In a lab that was itself started without root there is only
// one real user, so the command can still read the lab's files.
func (c *Cmd) Unprivileged() *Cmd {
	if IsRealRoot() {
		c.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	} else {
		becomeUser(c.SysProcAttr, nobody)
	}
	return c
}

// WithCapabilities limits the programs that start runs, on a thread that then ends.
func WithCapabilities(start func() error, kept ...uintptr) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		for capability := range uintptr(64) {
			if !slices.Contains(kept, capability) {
				_ = unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) // the kernel knows fewer than 64
			}
		}
		done <- start()
	}()
	return <-done
}

// WhenIdle gives the programs that start runs only the processor time that no other wants.
// They inherit that from a thread that then ends.
func WhenIdle(start func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_IDLE, Nice: 19}, 0)
		if err == nil {
			err = start()
		}
		done <- err
	}()
	return <-done
}

// IsRealRoot reports whether the lab has more users than one, as it does when
// root starts it.
func IsRealRoot() bool {
	mapping, _ := os.ReadFile("/proc/self/uid_map")
	fields := strings.Fields(string(mapping))
	return len(fields) != 3 || fields[2] != "1"
}

// Start is [exec.Cmd.Start] in the namespace.
func (c *Cmd) Start() error {
	if err := c.namespace.Do(c.Cmd.Start); err != nil {
		return err
	}
	c.namespace.t.Cleanup(func() { _ = c.Process.Kill() })
	return nil
}

// Run is [exec.Cmd.Run] in the namespace.
func (c *Cmd) Run() error { return c.namespace.Do(c.Cmd.Run) }

// Output is [exec.Cmd.Output] in the namespace.
func (c *Cmd) Output() ([]byte, error) { return c.capture(c.Cmd.Output) }

// CombinedOutput is [exec.Cmd.CombinedOutput] in the namespace.
func (c *Cmd) CombinedOutput() ([]byte, error) { return c.capture(c.Cmd.CombinedOutput) }

func (c *Cmd) capture(run func() ([]byte, error)) (out []byte, err error) {
	err = c.namespace.Do(func() error {
		out, err = run()
		return err
	})
	return out, err
}

// MustOutput runs a command that must succeed, and returns its standard output
// without the space around it.
func (c *Cmd) MustOutput() string {
	c.namespace.t.Helper()
	var complaints bytes.Buffer
	c.Stderr = &complaints
	out, err := c.Output()
	if err != nil {
		c.namespace.t.Fatalf("%v in %s: %v\n%s%s", c.Args, c.namespace.Name, err, out, &complaints)
	}
	return strings.TrimSpace(string(out))
}

// Transcript collects a process's output, and may be read while it runs.
type Transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *Transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *Transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}
