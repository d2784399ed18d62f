package node

import (
	"os"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// StartWithoutNode runs only etcd and the API server, which needs no images and
// takes seconds. No controller makes service accounts, and no pod runs.
func StartWithoutNode(t lab.T) *Cluster {
	t.Helper()
	l := lab.New(t)
	c := &Cluster{cluster: &cluster{owner: t, lab: l}, Node: l.Node, Cloud: l.Cloud, t: t}
	c.writeCredentials()
	c.startEtcd()
	c.StartAPIServer()
	return c
}

// BackUpEtcd copies etcd's data. The API server must be idle meanwhile.
func (c *Cluster) BackUpEtcd() {
	c.t.Helper()
	c.must(os.CopyFS(c.path("etcd-backup"), os.DirFS(c.path("etcd"))), "back etcd up")
}

// RestoreEtcd stops the API server, takes etcd back to the data and the revision of
// the backup, and starts the API server again.
func (c *Cluster) RestoreEtcd() {
	c.t.Helper()
	c.apiServer.Stop()
	c.etcd.Stop()
	c.must(os.RemoveAll(c.path("etcd")), "remove etcd's data")
	c.must(os.CopyFS(c.path("etcd"), os.DirFS(c.path("etcd-backup"))), "restore etcd")
	c.startEtcd()
	c.StartAPIServer()
}
