//go:build e2e

package chart

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestEachNamespaceFolderIsMountedWithPropagationAndNamedToEveryCommand(t *testing.T) {
	for values, want := range map[string]string{
		"":                          "/var/run/netns",
		"mode: remove":              "/var/run/netns",
		"netnsDir: /a,/b":           "/a,/b",
		"netnsDir: [/a, '/b: #c']":  "/a,/b: #c",
		"netnsDir: [/a/, /a, //a/]": "/a",
	} {
		pod := proxyPod(t, render(t, values))
		if env := pod.Containers[0].Env; !slices.Contains(env, corev1.EnvVar{Name: "IMDS_PROXY_NETNS_DIR", Value: want}) {
			t.Errorf("%q gives the variables %v", values, env)
		}
		var mounted []string
		for _, mount := range pod.Containers[0].VolumeMounts {
			if mount.MountPropagation == nil {
				continue
			}
			volume := pod.Volumes[slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
			if *mount.MountPropagation != corev1.MountPropagationHostToContainer || !mount.ReadOnly || volume.HostPath.Path != mount.MountPath {
				t.Errorf("%q mounts %v as %v", values, &volume, &mount)
			}
			mounted = append(mounted, mount.MountPath)
		}
		if strings.Join(mounted, ",") != want {
			t.Errorf("%q mounts %q", values, mounted)
		}
	}
}

func TestTheProxyHasOnlyTheCapabilitiesThatItNeeds(t *testing.T) {
	for values, want := range map[string]string{
		"":                   "[ALL] [NET_ADMIN SYS_ADMIN BPF]",
		"mode: remove":       "[ALL] [NET_ADMIN SYS_ADMIN BPF]",
		"uplinkGuard: false": "[ALL] [NET_ADMIN SYS_ADMIN]",
	} {
		capabilities := proxyPod(t, render(t, values)).Containers[0].SecurityContext.Capabilities
		if got := fmt.Sprint(capabilities.Drop, capabilities.Add); got != want {
			t.Errorf("%q drops and adds %s, want %s", values, got, want)
		}
	}
}

func TestTheNotesWarnOfACPURequestUnder100m(t *testing.T) {
	for values, want := range map[string]bool{
		"":                                     false,
		"resources: {requests: {cpu: 0.1}}":    false,
		"resources: {requests: {cpu: '1'}}":    false,
		"resources: {requests: {cpu: 99m}}":    true,
		"resources: {requests: {cpu: 0.05}}":   true,
		"resources: {requests: {cpu: '0.05'}}": true,
		"resources: null":                      true,

		"resources: {requests: null, limits: {cpu: 1}}":     false,
		"resources: {requests: {cpu: 0}, limits: {cpu: 1}}": true,
	} {
		// `helm template` leaves the notes out.
		cmd := exec.Command("helm", "install", "imds-proxy", chart, "--dry-run=client", "--set=image.repository=example/imds-proxy", "--values=-")
		cmd.Stdin = strings.NewReader(values)
		out, err := cmd.CombinedOutput()
		_, notes, found := strings.Cut(string(out), "\nNOTES:")
		if err != nil || !found || strings.Contains(notes, "resources.requests.cpu=100m") != want {
			t.Errorf("%q: want a warning: %t; got %v and the notes %s", values, want, err, notes)
		}
	}
}
