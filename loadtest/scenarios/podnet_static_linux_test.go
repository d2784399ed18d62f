package scenarios

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// eachHostNetwork runs a test with containers on a bridge, as Docker's are, and with routed ones.
func eachHostNetwork(t *testing.T, test func(t *testing.T, on []lab.PodOption, length string)) {
	t.Run("bridged", func(t *testing.T) { t.Parallel(); test(t, []lab.PodOption{lab.Bridged()}, "/16") })
	t.Run("routed", func(t *testing.T) { t.Parallel(); test(t, nil, "/32") })
}

// awaitRemembered waits until the proxy has kept a container's address, which takes no request.
func awaitRemembered(t *testing.T, l *lab.Lab, pod *lab.Pod) {
	t.Helper()
	lab.Eventually(t, func() error {
		if kept, _ := os.ReadFile(filepath.Join(l.StateDir, "callers.json")); !strings.Contains(string(kept), `"`+pod.IPv4.String()+`"`) {
			return fmt.Errorf("%s is not among the callers: %s", pod.IPv4, kept)
		}
		return nil
	})
}

func TestAContainerThatForgesOrChangesItsAddressStaysItselfAlsoAfterARestart(t *testing.T) {
	t.Parallel()
	eachHostNetwork(t, func(t *testing.T, on []lab.PodOption, length string) {
		l := lab.NewAWS(t, "victim", "thief", "absent")
		victim, absent := l.AddPod("victim", on...), l.AddPod("absent", on...)
		absent.Remove()
		proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(victim)})
		thief := l.AddPod("thief", on...)
		awaitRemembered(t, l.Lab, thief)

		// It has not asked yet, so only its link has shown its address.
		thief.RemoveAddress("eth0", thief.IPv4.String()+length)
		thief.AddAddress("eth0", absent.IPv4.String()+length)
		thief.AddAddress("eth0", lab.HostPrefix(victim.IPv4))
		l.SetPolicy(lab.RolePolicy(victim, thief, absent))
		awaitAtBoth(t, l, thief.Namespace, "thief")
		expectThemselves := func() {
			t.Helper()
			clientAt(t, l, thief.Namespace, victim.IPv4).expect("thief")
			clientAt(t, l, thief.Namespace, absent.IPv4).expect("thief")
			expectAtBoth(t, l, victim.Namespace, "victim")
		}
		expectThemselves()

		// A second name, such as `ip netns attach` gives, does not make it a new container.
		thief.MountAt(filepath.Join(l.NetnsDir, "0-alias"))
		proxy.Kill()
		proxy = l.StartProxy(lab.ProxyConfig{})
		expectThemselves()

		l.StartProxy(lab.ProxyConfig{})
		proxy.Stop()
		expectThemselves()
	})
}

func TestAContainerGetsNothingUnlessTheNodeRoutesItsAddressThroughItsLink(t *testing.T) {
	t.Parallel()
	for name, add := range map[string]func(*testing.T, *lab.Lab) *lab.Pod{
		"macvlan": func(t *testing.T, l *lab.Lab) *lab.Pod {
			pod, err := l.AddMacvlanPod("container")
			networkMust(t, err)
			return pod
		},
		"no network": func(_ *testing.T, l *lab.Lab) *lab.Pod { return l.AddUnwiredPod("container") },
		"no network, and a link of its own making": func(_ *testing.T, l *lab.Lab) *lab.Pod {
			l.AddPod("owner of the bridge", lab.Bridged())
			pod := l.AddUnwiredPod("container")
			pod.Connect("eth0", pod.Namespace, "peer")
			pod.AddAddress("eth0", "10.2.0.99/16")
			return pod
		},
		"an address of a network that it is not on": func(_ *testing.T, l *lab.Lab) *lab.Pod {
			l.AddPod("owner of the bridge", lab.Bridged())
			pod := l.AddPod("container")
			pod.RemoveAddress("eth0", lab.HostPrefix(pod.IPv4))
			pod.AddAddress("eth0", "10.2.0.99/16")
			return pod
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.NewAWS(t, "anyone")
			pod := add(t, l.Lab)
			l.StartProxy(lab.ProxyConfig{Policy: lab.Policy("  - {name: all, match: {cidrs: [10.0.0.0/8, 127.0.0.0/8, \"::1/128\"]}, aws: {role: anyone}}\n")})

			clientsIn(t, l, pod.Namespace)[0].expect(kubeUnknown)
			expectAtBoth(t, l, l.AddPod("ordinary").Namespace, "anyone")
		})
	}
}

func TestAContainerThatWasDisconnectedLosesItsAddressToTheNextOne(t *testing.T) {
	t.Parallel()
	eachHostNetwork(t, func(t *testing.T, on []lab.PodOption, _ string) {
		l := lab.NewAWS(t, "payments")
		first := l.AddPod("payments", on...)
		l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(first)})
		expectAtBoth(t, l, first.Namespace, "payments")

		networkMust(t, l.Node.Netlink.LinkDel(l.Node.Link(first.HostLink)))
		next := l.AddPod("next", append(on, lab.At(first.IPv4), lab.OnLink(first.HostLink))...)

		expectAtBoth(t, l, next.Namespace, "payments")
		clientsIn(t, l, first.Namespace)[0].await(kubeUnknown)
	})
}

func TestOfTwoContainersWithOneAddressOnlyOneThatWasKnownFirstIsServed(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "twin", "first")
	twin, first := l.AddPod("twin", lab.Bridged()), l.AddPod("first", lab.Bridged())
	otherTwin := l.AddPod("other twin", lab.Bridged(), lab.At(twin.IPv4))
	proxy := l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(twin, first)})
	awaitRemembered(t, l.Lab, first)
	second := l.AddPod("second", lab.Bridged(), lab.At(first.IPv4))

	for range 2 {
		for pod, want := range map[*lab.Pod]string{twin: kubeUnknown, otherTwin: kubeUnknown, first: "first", second: kubeUnknown} {
			clientsIn(t, l, pod.Namespace)[0].expect(want)
		}
		proxy.Kill()
		proxy = l.StartProxy(lab.ProxyConfig{})
	}
}

func TestAContainerWithOnlyIPv6IsKnownByThatAddress(t *testing.T) {
	t.Parallel()
	networkNeedsIPv6(t)
	l := lab.NewAWS(t, "six")
	pod := l.AddPod("six", lab.Bridged(), lab.At(netip.MustParseAddr("fd00:10:2::66")))
	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(pod)})
	expectAtBoth(t, l, pod.Namespace, "six")
}

func TestOnADockerHostASuccessorThatFindsNoContainerDoesNotTakeOver(t *testing.T) {
	t.Parallel()
	l, container, _ := servedPod(t)
	awaitRemembered(t, l.Lab, container)

	successor := l.LaunchProxy(lab.ProxyConfig{Flags: []string{"--netns-dir=" + t.TempDir()}})

	successor.WaitLog("none of the node's running pods can be served", "--netns-dir")
	expectAtBoth(t, l, container.Namespace, container.Name)
	container.Remove()
	successor.WaitReady()
}

func TestAnAddressFromBeforeARebootKeepsNoContainerFromIt(t *testing.T) {
	t.Parallel()
	l := lab.NewAWS(t, "payments")
	container := l.AddPod("payments", lab.Bridged())
	// After a reboot, the same index and the same address are given out again.
	l.WriteFile("state/callers.json", fmt.Sprintf(`{"1:1": {"address": %q, "link": {"index": %d, "name": "vethgone"}}}`,
		container.IPv4, l.Node.Link(container.HostLink).Attrs().Index))

	l.StartProxy(lab.ProxyConfig{Policy: lab.RolePolicy(container)})

	expectAtBoth(t, l, container.Namespace, "payments")
}
