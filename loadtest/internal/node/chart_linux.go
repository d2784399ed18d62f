package node

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator"
	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
	"github.com/imds-proxy/imds-proxy/providers"
)

// Release names the Helm release and the DaemonSet, which are in kube-system.
const Release = "imds-proxy"

// labValues tie the chart to the lab's image and cloud. The last value only saves time.
const labValues = `image: {tag: %s, pullPolicy: Never}
provider: %s
aws: {stsEndpoint: %q}
azure: {authorityHost: %q, tenantId: %q}
extraEnv: [{name: SSL_CERT_FILE, value: /entra-ca.pem}]
extraVolumes: [{name: entra-ca, hostPath: {path: %q}}, {name: no-firmware, emptyDir: {}}]
extraVolumeMounts: [{name: entra-ca, mountPath: /entra-ca.pem, readOnly: true}%s]
minReadySeconds: 0
`

// helmValues are what a guide's commands leave to the reader or to the defaults.
const helmValues = `image: {repository: ` + ProxyRepository + `}
check: {enabled: false}
`

func (c *Cluster) labValues() string {
	cloud := providers.AWS
	if c.onAzure.Load() {
		cloud = providers.Azure
	}
	// A container sees the DMI of the machine that runs the tests, which may be on any cloud.
	hideFirmware := ""
	if _, err := os.Stat("/sys/class/dmi"); err == nil {
		hideFirmware = ", {name: no-firmware, mountPath: /sys/class/dmi}"
	}
	return fmt.Sprintf(labValues, ProxyTag, cloud, lab.STSURL, lab.EntraURL, emulator.AzureTenantID, c.path(entraAuthorityFile), hideFirmware)
}

// BaseValues are the texts of the values files that [Cluster.Helm] starts from.
func (c *Cluster) BaseValues() []string { return []string{c.labValues(), helmValues} }

// Helm returns a helm command, such as "template", for the chart. Each of
// values is the text of a values file, and overrides those before it.
func (c *Cluster) Helm(command string, values ...string) *lab.Cmd {
	c.t.Helper()
	root, err := lab.ModuleRoot()
	c.must(err, "find the chart")
	return c.HelmOf(filepath.Join(root, "deploy/helm/imds-proxy"), command, values...)
}

// HelmOf is [Cluster.Helm] for another copy or release of the chart.
func (c *Cluster) HelmOf(chart, command string, values ...string) *lab.Cmd {
	c.t.Helper()
	args := append(strings.Fields(command), Release, chart, "--namespace=kube-system")
	for i, text := range append(c.BaseValues(), values...) {
		args = append(args, "--values="+c.lab.WriteFile(fmt.Sprintf("values-%d.yaml", i), text))
	}
	return c.Command("helm", args...)
}

// Install installs the chart, or upgrades it to exactly these values, and waits
// for the rollout. The release stays after the test. A change of the policy
// alone restarts nothing, and takes a moment to apply.
func (c *Cluster) Install(values ...string) {
	c.t.Helper()
	c.Helm("upgrade --install --force-conflicts", values...).MustOutput()
	c.AwaitRollout()
}

// Uninstall takes the proxy off the node the way that the chart's notes say.
func (c *Cluster) Uninstall() {
	c.t.Helper()
	if c.Command("helm", "status", Release, "--namespace=kube-system").Run() != nil {
		return
	}
	c.Install("mode: remove")
	c.Command("helm", "uninstall", Release, "--namespace=kube-system").MustOutput()
	c.AwaitNoProxy()
}

// SetPolicy edits the policy's ConfigMap. It takes a moment to apply.
func (c *Cluster) SetPolicy(policy string) {
	c.t.Helper()
	patch := corev1.ConfigMap{Data: map[string]string{"policy.yaml": policy}}
	c.must(c.Call(http.MethodPatch, "/api/v1/namespaces/kube-system/configmaps/"+Release+"-policy", patch, nil), "set the policy")
}

// AwaitRollout waits until the only proxy pod is an up-to-date and ready one,
// and returns it.
func (c *Cluster) AwaitRollout() *corev1.Pod {
	c.t.Helper()
	var pods []corev1.Pod
	c.Eventually(func() error {
		var set appsv1.DaemonSet
		if err := c.Call(http.MethodGet, "/apis/apps/v1/namespaces/kube-system/daemonsets/"+Release, nil, &set); err != nil {
			return err
		}
		status := set.Status
		if status.ObservedGeneration != set.Generation || status.UpdatedNumberScheduled != 1 || status.NumberAvailable != 1 {
			return fmt.Errorf("the rollout has not finished: %v", &status)
		}
		if pods = c.ProxyPods(); len(pods) != 1 || pods[0].DeletionTimestamp != nil || !isReady(&pods[0]) {
			return fmt.Errorf("there are %d proxy pods, and not one that is ready", len(pods))
		}
		return nil
	})
	return &pods[0]
}

func isReady(pod *corev1.Pod) bool {
	return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].Ready
}

// AwaitNoProxy waits until the proxy's last pod is gone.
func (c *Cluster) AwaitNoProxy() {
	c.t.Helper()
	c.Eventually(func() error {
		if len(c.ProxyPods()) > 0 {
			return errors.New("the proxy still has a pod")
		}
		return nil
	})
}

// ProxyPods lists the DaemonSet's pods.
func (c *Cluster) ProxyPods() []corev1.Pod {
	c.t.Helper()
	var list corev1.PodList
	path := "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=imds-proxy"
	c.must(c.Call(http.MethodGet, path, nil, &list), "list the proxy's pods")
	return list.Items
}

// InProxy returns a `kubectl exec` of imds-proxy in the proxy's pod.
func (c *Cluster) InProxy(args ...string) *lab.Cmd {
	return c.Command("kubectl", append([]string{"exec", "--namespace=kube-system", "daemonset/" + Release, "--", "imds-proxy"}, args...)...)
}

// ProxyLog is the log of every proxy that the node still has one of. It is
// read from the node's files, so it needs no API server.
func (c *Cluster) ProxyLog() (text string) {
	files, _ := filepath.Glob(c.HostPath("/var/log/pods/kube-system_" + Release + "-*/imds-proxy/*.log"))
	for _, file := range files {
		log, _ := os.ReadFile(file)
		text += string(log)
	}
	return text
}
