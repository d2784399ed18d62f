package scenarios

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/kubeapi"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// kubePolicy gives the pods of red and blue the roles of those names. The
// fallback is what a mistake would hand out.
const kubePolicy = `version: 1
rules:
  - {name: red, match: {namespaces: [red]}, aws: {role: red}}
  - {name: blue, match: {namespaces: [blue]}, aws: {role: blue}}
  - {name: none, match: {namespaces: [none]}}
  - {name: rest, match: {namespaces: ["*"]}, fallback: true, aws: {role: default}}
`

const networkVictimPolicy = "version: 1\nrules: [{name: victim, match: {namespaces: [victim]}, aws: {role: victim}}]"

// kubeLab is an AWS node of a cluster.
type kubeLab struct {
	*lab.AWS
	*kubeapi.Cluster
	t     *testing.T
	proxy *lab.Proxy
}

func newKubeLab(t *testing.T) *kubeLab {
	api := apiserver.New()
	l := lab.NewAWSWith(t, emulator.AWSConfig{}, emulator.STSConfig{Cluster: api.Cluster(), Roles: []emulator.Role{
		{ARN: "red"}, {ARN: "blue"}, {ARN: "default"}, {ARN: "irsa", Subjects: []string{emulator.Subject("shop", "api")}},
	}})
	return &kubeLab{AWS: l, Cluster: kubeapi.Attach(t, l.Lab, api), t: t}
}

func (k *kubeLab) start(env ...string) *kubeLab {
	k.t.Helper()
	k.proxy = k.StartProxy(lab.ProxyConfig{Policy: kubePolicy, Flags: k.Flags, Env: env})
	return k
}

func kubePod(namespace, name string) apiserver.Pod {
	return apiserver.Pod{Namespace: namespace, Name: name}
}

func (k *kubeLab) must(err error) {
	k.t.Helper()
	if err != nil {
		k.t.Fatal(err)
	}
}

// role makes one attempt, as an SDK would, and never waits to try again. It
// gives the role's name, or the status and the reason of the refusal.
func (k *kubeLab) role(pod *lab.Pod) string {
	k.t.Helper()
	token := pod.TokenHeader()
	reply := pod.Get(lab.RolesPath, token)
	if reply.Status == http.StatusOK {
		if reply = pod.Get(lab.RolesPath+reply.Body, token); reply.Status == http.StatusOK {
			return k.RoleIn(reply.Body)
		}
	}
	return fmt.Sprint(reply.Status, " ", reply.Reason())
}

const kubeUnknown = "503 unknown_caller"

func (k *kubeLab) wantRole(pod *lab.Pod, want string) {
	k.t.Helper()
	if got := k.role(pod); got != want {
		k.t.Fatalf("%s got %s, not %s", pod.Name, got, want)
	}
}

// awaitRole allows for a retry, and for the answers in meanwhile, but for no others.
func (k *kubeLab) awaitRole(pod *lab.Pod, want string, meanwhile ...string) {
	k.t.Helper()
	lab.Eventually(k.t, func() error {
		got := k.role(pod)
		if got == want {
			return nil
		}
		if got != kubeUnknown && !slices.Contains(meanwhile, got) {
			k.t.Fatalf("%s got %s, not %s", pod.Name, got, want)
		}
		return fmt.Errorf("%s still gets %s", pod.Name, got)
	})
}

func TestWithoutAPodIPTheFirstRequestGetsTheRightRoleAndAStrangerNone(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	k.wantRole(k.StartPod(kubePod("red", "routed")).Pod, "red")
	k.wantRole(k.StartPod(kubePod("blue", "bridged"), lab.Bridged()).Pod, "blue")

	// Its status has the address, but only a record says which pod a namespace is.
	stranger := k.AddPod("stranger")
	k.PutPod(apiserver.Pod{Namespace: "red", Name: "stranger", IPs: []string{stranger.IPv4.String()}})
	reply := stranger.Get(lab.RolesPath, stranger.TokenHeader())
	if reply.Status != http.StatusServiceUnavailable || !strings.Contains(reply.Body, "CNI cache") {
		t.Errorf("the stranger got %v", reply)
	}
}

func TestATerminatingPodIsServedToTheEnd(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod := k.StartPod(kubePod("red", "api"))
	pod.Object.Terminating = true
	k.PutPod(pod.Object)
	// Events come in order: once a later pod is known, so is the termination.
	k.awaitRole(k.StartPod(kubePod("blue", "later")).Pod, "blue")
	k.wantRole(pod.Pod, "red")
	k.DeletePod(pod.Object)
	k.awaitRole(pod.Pod, kubeUnknown, "red")
}

func TestAReusedAddressNeverGetsTheOldRoleWhileTheDeletionIsWithheld(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	old := k.StartPod(kubePod("red", "old"))
	k.wantRole(old.Pod, "red")

	k.HoldWatches()
	old.Remove() // its record stays too
	k.DeletePod(old.Object)
	successor := k.StartPod(kubePod("blue", "new"), lab.At(old.IPv4), lab.OnLink(old.HostLink))
	k.wantRole(successor.Pod, kubeUnknown)
	k.Heal()
	k.awaitRole(successor.Pod, "blue")
}

func TestANamespaceThatTakesAnothersNameWhileTheProxyIsPausedGetsItsOwnRole(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t).start()
	pod := k.StartPod(kubePod("red", "pod"))
	for i, namespace := range []string{"blue", "red", "blue"} {
		k.wantRole(pod.Pod, pod.Object.Namespace)
		k.proxy.Pause()
		pod.Delete()
		next := k.AddPod("next", lab.Unmounted(), lab.At(pod.IPv4))
		next.NetnsPath = pod.NetnsPath
		next.Mount()
		pod = k.Adopt(k.PutPod(kubePod(namespace, fmt.Sprint("pod-", i))), next)
		k.proxy.Signal(syscall.SIGCONT)
		k.wantRole(pod.Pod, namespace)
	}
}

func TestAHostNetworkPodIsWarnedOfAndItsRoleIsNotFetched(t *testing.T) {
	t.Parallel()
	k := newKubeLab(t)
	k.PutPod(apiserver.Pod{Namespace: "red", Name: "agent", HostNetwork: true, IPs: []string{lab.NodeIPv4}})
	k.start().proxy.WaitLog("hostNetwork", "agent")
	k.awaitEvent("agent", "host's network")
	if calls := k.STS.Count("/assumerole"); calls != 0 {
		t.Errorf("STS got %d calls", calls)
	}
}
