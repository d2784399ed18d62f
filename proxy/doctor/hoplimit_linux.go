package doctor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"sort"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func checkHopLimit(n *node) finding {
	switch c, err := n.cloud(); {
	case n.Provider.Upstream == nil:
		return notChecked("the node is in no cloud")
	case err != nil:
		return notChecked("the metadata service did not answer")
	case !n.AllClouds.Named(c.Cloud).Advice.HopLimit:
		return notChecked("only AWS has a hop limit")
	case n.Provider.Upstream.Scheme != "http":
		return notChecked("the upstream is not plain HTTP")
	}
	limit, err := measureHopLimit(n.tokenArrives)
	if err != nil {
		return notChecked("%v", err)
	}
	evidence := []string{fmt.Sprintf("the token reply arrives with IP TTL %d", limit)}
	plain, err := n.get(n.Provider.Upstream.String()+"/latest/meta-data/instance-id", false)
	tokenless := err == nil && plain.status == http.StatusOK
	if tokenless {
		evidence = append(evidence, "requests without a token (IMDSv1) are answered too, at any distance")
	}
	const install = "# Install imds-proxy, which needs no more than hop limit 1."
	var f finding
	switch open := limit > 1 || tokenless; {
	case n.isFenced() && !open:
		f = passed("hop limit 1: pods cannot use the real service, and the proxy needs no more")
	case n.isFenced():
		f = passed("hop limit %d: pods could get the node's role if the rules were absent, as early in a boot", limit).WithFix(
			"# To close that gap:",
			`aws ec2 modify-instance-metadata-options --instance-id "$INSTANCE_ID" --http-tokens required --http-put-response-hop-limit 1`)
	case open:
		f = warning("hop limit %d and no proxy: every pod can get the node's role", limit).WithFix(install)
	default:
		f = warning("hop limit 1 and no proxy: a pod's token request hangs, unless it uses the host's network").WithFix(install)
	}
	return f.WithEvidence(evidence...)
}

// measureHopLimit finds the highest minimum TTL at which a token still arrives, in eight requests.
func measureHopLimit(arrives func(minTTL int) (bool, error)) (limit int, err error) {
	limit = 1 + sort.Search(254, func(i int) bool {
		var arrived bool
		if err == nil {
			arrived, err = arrives(i + 2)
		}
		return !arrived
	})
	return limit, err
}

// tokenArrives asks for a token on a socket that discards packets below a TTL.
// That needs no capability, and the socket counts what it discards, so a slow
// reply is not mistaken for a discarded reply.
func (n *node) tokenArrives(minTTL int) (bool, error) {
	conn, err := n.dial(net.JoinHostPort(n.Provider.Upstream.Hostname(), cmp.Or(n.Provider.Upstream.Port(), "80")))
	if err != nil {
		return false, err
	}
	defer conn.Close()
	tcp := conn.(*net.TCPConn)
	_ = tcp.SetLinger(0) // a reset spares the service its retransmissions
	raw, err := tcp.SyscallConn()
	if err != nil {
		return false, err
	}
	level, option := unix.IPPROTO_IP, unix.IP_MINTTL
	if tcp.RemoteAddr().(*net.TCPAddr).IP.To4() == nil {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_MINHOPCOUNT
	}
	var optionErr error
	if err := raw.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), level, option, minTTL) }); err != nil || optionErr != nil {
		return false, fmt.Errorf("set a minimum TTL: %w", cmp.Or(err, optionErr))
	}
	if _, err := fmt.Fprintf(conn, "PUT /latest/api/token HTTP/1.1\r\nHost: %s\r\n"+
		"X-aws-ec2-metadata-token-ttl-seconds: 1\r\nContent-Length: 0\r\n\r\n", n.Provider.Upstream.Host); err != nil {
		return false, err
	}
	status := make([]byte, len("HTTP/1.1 200"))
	for discarded := false; !discarded; {
		if n.ctx.Err() != nil {
			return false, errors.New("the token request got no reply")
		}
		_ = conn.SetReadDeadline(time.Now().Add(5 * time.Millisecond)) // a closed socket fails the read
		switch _, err := conn.Read(status); {
		case err == nil && bytes.HasSuffix(status, []byte(" 200")):
			return true, nil
		case err == nil:
			return false, fmt.Errorf("the token request got %q", status)
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return false, fmt.Errorf("the token request failed: %w", err)
		}
		_ = raw.Control(func(fd uintptr) { discarded = discardedPackets(fd) > 0 })
	}
	return false, nil
}

// discardedPackets returns how many packets the socket has dropped.
func discardedPackets(fd uintptr) uint32 {
	var counters [unix.SK_MEMINFO_VARS]uint32
	_ = getsockopt(int(fd), unix.SOL_SOCKET, unix.SO_MEMINFO, unsafe.Pointer(&counters), unsafe.Sizeof(counters)) // a failure leaves zero
	return counters[unix.SK_MEMINFO_DROPS]
}
