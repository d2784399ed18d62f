package doctor

import (
	"cmp"
	"context"
	"net"
	"os"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

func checkClusterIP(n *node) finding {
	if n.StaticCallers {
		return found(NotChecked, staticCallers)
	}
	host, err := n.clusterIP()
	if err != nil || host == "" {
		return found(NotChecked, "the kubernetes Service's address is not known here; run doctor in the proxy's pod")
	}
	address := net.JoinHostPort(host, cmp.Or(os.Getenv("KUBERNETES_PORT_443_TCP_PORT"), "443"))
	conn, dialErr := n.dial(address)
	if dialErr == nil {
		conn.Close()
		return found(OK, "the node reaches the API server's ClusterIP, %s", address)
	}
	const causes = "# ClusterIPs fail when kube-proxy is down, or the CIDRs disagree: see the kube-proxy and pod-cidr checks."
	if _, err := n.cluster(); err == nil {
		return found(Warning, "the API server's ClusterIP, %s, is unreachable; the proxy does not use it", address).because(dialErr.Error()).fix(causes)
	}
	return found(Failure, "the API server's ClusterIP, %s, is unreachable", address).because(dialErr.Error()).fix(causes).fix(withoutClusterIP()...)
}

func (n *node) clusterIP() (string, error) {
	// kubelet sets this in every pod, and it stays when KUBERNETES_SERVICE_HOST is replaced.
	if host := os.Getenv("KUBERNETES_PORT_443_TCP_ADDR"); host != "" {
		return host, nil
	}
	c, err := n.cluster()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(n.ctx, patience)
	defer cancel()
	service, err := kube.Get[struct {
		Spec struct {
			ClusterIP string `json:"clusterIP"`
		} `json:"spec"`
	}](ctx, c.client, "/api/v1/namespaces/default/services/kubernetes")
	return service.Spec.ClusterIP, err
}
