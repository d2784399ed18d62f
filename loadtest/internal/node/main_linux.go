package node

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// imagesVariable tells the tests in the lab where the image archives are.
const imagesVariable = "IMDS_LAB_IMAGES"

// Main builds the images, then runs a package's tests in the lab; see [lab.Main].
func Main(m interface{ Run() int }, before ...func() error) int {
	if os.Geteuid() != 0 {
		fmt.Println(`SKIP: a Kubernetes node needs root: sudo env "PATH=$PATH" make e2e`)
		if ci, _ := strconv.ParseBool(os.Getenv("CI")); ci {
			return 1
		}
		return 0
	}
	cleanUp := func() {}
	defer func() { cleanUp() }()
	prepare := func() error {
		if err := UseTools("etcd", "containerd", "kubelet", "helm"); err != nil {
			return err
		}
		images, err := os.MkdirTemp("", "imds-lab-images-")
		if err != nil {
			return err
		}
		// A shared cluster outlives every test, so its cgroups are removed from out here.
		cgroups := "imds-lab-" + rand.Text()[:8] + "-"
		cleanUp = func() {
			os.RemoveAll(images)
			removeCgroups(cgroups)
		}
		if err := buildImages(images); err != nil {
			return err
		}
		return errors.Join(os.Setenv(imagesVariable, images), os.Setenv(cgroupsVariable, cgroups))
	}
	return lab.Main(m, append([]func() error{prepare}, before...)...)
}

// Shared is a cluster that the first test to ask for boots, and that lasts as
// long as the lab. Its tests must not run in parallel.
type Shared struct {
	Options Options

	boot    sync.Once
	cluster *Cluster
}

// For returns the cluster, reporting to t.
func (s *Shared) For(t lab.T) *Cluster {
	t.Helper()
	s.boot.Do(func() { s.cluster = Start(everlasting{t}, s.Options) })
	if s.cluster == nil {
		t.Fatalf("the cluster failed to boot in an earlier test")
	}
	return s.cluster.For(t)
}

// everlasting keeps what is made for a test until the lab ends.
type everlasting struct{ lab.T }

func (everlasting) Cleanup(func()) {}
