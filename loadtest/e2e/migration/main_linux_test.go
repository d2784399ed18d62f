//go:build e2e

// Package migration moves a real Kubernetes node from each old tool to the
// proxy and back, as the guides say.
package migration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/node"
)

var shared node.Shared

func TestMain(m *testing.M) { os.Exit(node.Main(m)) }

// apply makes the objects of a file in testdata, until the test ends.
func apply(t *testing.T, c *node.Cluster, name string) {
	file := filepath.Join("testdata", name)
	c.Kubectl("apply", "--server-side", "--filename="+file)
	t.Cleanup(func() { c.Kubectl("delete", "--wait=false", "--filename="+file) })
}

// awaitOnlyTool waits until the API server has pods of these programs, and none
// of an earlier test's.
func awaitOnlyTool(c *node.Cluster, want string) {
	c.Eventually(func() error {
		got := c.Kubectl("get", "pods", "--namespace=kube-system", "--selector=app", "--output=jsonpath={.items[*].metadata.labels.app}")
		if got != want {
			return fmt.Errorf("the old tools are %q, want %q", got, want)
		}
		return nil
	})
}

type plan struct {
	Tool                 string
	NamespaceAnnotations []struct{ Command string }
	Differences          []struct{ Pod string }
	NetworkPolicies      []struct{ Name string }
	DefaultDeny          []struct{ Namespace string }
	PrivilegedPods       []string

	values string
}

// migrate runs the command as a user who may only read, so that the API server
// would refuse any change, and then the commands that it prints.
func migrate(t *testing.T, c *node.Cluster) plan {
	t.Helper()
	c.Apply(`
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: lister}
rules: [{apiGroups: ["*"], resources: ["*"], verbs: [list]}, {apiGroups: [""], resources: [configmaps], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: lister}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lister}
subjects: [{kind: User, name: lister}]`)
	config, err := clientcmd.LoadFromFile(c.Kubeconfig)
	if err != nil {
		t.Fatal(err)
	}
	for _, user := range config.AuthInfos {
		user.Impersonate = "lister"
	}
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	if err := clientcmd.WriteToFile(*config, kubeconfig); err != nil {
		t.Fatal(err)
	}
	c.Eventually(func() error { return c.Command("kubectl", "get", "pods", "--kubeconfig="+kubeconfig).Run() })

	p := plan{values: c.Command("imds-proxy", "migrate", "--kubeconfig="+kubeconfig).MustOutput()}
	t.Log(p.values)
	if err := json.Unmarshal([]byte(c.Command("imds-proxy", "migrate", "--kubeconfig="+kubeconfig, "-o", "json").MustOutput()), &p); err != nil {
		t.Fatal(err)
	}
	for _, annotation := range p.NamespaceAnnotations {
		c.Command("sh", "-c", annotation.Command).MustOutput()
	}
	return p
}

func wantRefusal(t *testing.T, pod *node.Pod, path, reason string, headers ...string) {
	t.Helper()
	if reply := pod.Get(path, headers...); reply.Status == http.StatusOK || reply.Reason() != reason {
		t.Errorf("%s: want %s, got %v", pod.Name, reason, reply)
	}
}
