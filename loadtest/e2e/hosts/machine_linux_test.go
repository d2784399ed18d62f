//go:build e2e

// Package hosts follows docs/hosts.md under a booted systemd, with Debian's Docker and Podman.
//
// The page's commands run as written, but for three things: sudo runs its arguments, sudoedit
// saves the page's policy, and a local image with curl stands in for the AWS CLI's.
package hosts

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

func TestMain(m *testing.M) {
	os.Exit(lab.Main(m, func() error { return node.UseTools("podman") }))
}

var (
	//go:embed boot.sh
	bootScript string
	//go:embed image.sh
	imageScript string
)

const image = "localhost/app"

// session starts each shell on the machine. It joins the machine's cgroups, so that Podman's containers do.
const session = `set -euo pipefail
unset BASH_ENV
cd /sys/fs/cgroup
for hierarchy in $(cat /mnt/hierarchies); do
  # In version 2, a cgroup that has children takes no process.
  [ $hierarchy != . ] || hierarchy=init.scope
  echo $$ >$hierarchy/cgroup.procs
done
cd /mnt/home
sudo() { "$@"; }
sudoedit() { cp edited.yaml "$1"; }
`

// machine is an EC2 instance at hop limit 2, where an unguarded container gets the instance's role.
type machine struct {
	*lab.AWS
	t      *testing.T
	engine string
	page   *node.Page
	disk   string
	init   *lab.Cmd
}

// newMachine boots a machine on which the engine has the image, and the proxy is not installed.
func newMachine(t *testing.T, engine string) *machine {
	if !lab.IsRealRoot() {
		lab.SkipOutsideCI(t, "Docker and Podman need root")
	}
	m := &machine{t: t, engine: engine, disk: t.TempDir()}
	m.page = node.ReadPage(t, "docs/hosts.md", "docker", engine, "amazon/aws-cli sts get-caller-identity", image+" credentials")
	t.Cleanup(func() {
		if log, _ := os.ReadFile(m.disk + "/imds-proxy.log"); t.Failed() {
			t.Logf("the proxy's log ends:\n%s", log[max(0, len(log)-4000):])
		}
	})
	must(t, os.CopyFS(m.disk+"/home/deploy/systemd", os.DirFS("../../../deploy/systemd")))
	m.write("session", session)
	m.boot()
	m.Node.Command("install", "-D", lab.ProxyPath, m.disk+"/home/bin/imds-proxy").MustOutput()
	m.Node.Command("sh", "-c", "exec >"+m.disk+"/home/image.tar\n"+imageScript).MustOutput()
	m.run(engine + " import image.tar " + image)
	m.run("mkdir /etc/imds-proxy; echo IMDS_PROXY_AWS_STS_ENDPOINT=" + lab.STSURL + " >/etc/imds-proxy/environment")
	return m
}

// boot cuts the power if the machine runs, and starts it from its disk with a new network stack.
func (m *machine) boot() {
	m.t.Helper()
	if m.init != nil {
		_ = m.init.Process.Kill()
		_ = m.init.Wait()
	}
	roles := []emulator.Role{{ARN: "reports"}, {ARN: "red"}, {ARN: "blue"}}
	m.AWS = lab.NewAWSWith(m.t, emulator.AWSConfig{HopLimit: 2}, emulator.STSConfig{Roles: roles})

	var log lab.Transcript
	init := m.Node.Command("sh", "-c", bootScript, "boot", m.disk, node.NewCgroup(m.t))
	init.Stdout, init.Stderr = &log, &log
	init.SysProcAttr.Cloneflags = syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC
	must(m.t, init.Start())
	m.init = init
	m.t.Cleanup(func() {
		_ = init.Process.Kill()
		_ = init.Wait()
	})
	// Until systemd runs, a shell in these namespaces would still see the real /etc and /usr.
	lab.Eventually(m.t, func() error {
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root/run/systemd/private", init.Process.Pid)); err != nil {
			return fmt.Errorf("systemd has not started:\n%s", &log)
		}
		return nil
	})
	m.run("systemctl start multi-user.target docker podman-restart")
}

// run runs a script that must succeed in root's shell on the machine. The word ENGINE stands for docker or podman.
func (m *machine) run(script string) string {
	m.t.Helper()
	return m.Node.Command("nsenter", fmt.Sprint("--target=", m.init.Process.Pid), "--all",
		"env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/mnt/home",
		"BASH_ENV=/mnt/home/session", "bash", "-c", strings.ReplaceAll(script, "ENGINE", m.engine)).MustOutput()
}

// write saves a file in the shell's working directory.
func (m *machine) write(name, text string) {
	m.t.Helper()
	must(m.t, os.WriteFile(filepath.Join(m.disk, "home", name), []byte(text), 0o644))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
