package load

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// referencePort is where a reference listens, on the node's own address.
const referencePort = 8181

func listenAddress() string { return fmt.Sprint(lab.NodeIPv4, ":", referencePort) }

// replies holds what a server answers, by the path and query asked for.
type replies map[string]lab.Reply

// references starts the servers that the proxy is compared with. Each has a
// node of its own, with no proxy and as many calling pods. Each of those
// sends the first pod's request, and gets what the proxy answered to it.
func (b *bench) references(calls []call) []*subject {
	first := calls[0]
	reply, carried := replies{}, []string(nil)
	for _, step := range first.request.Steps() {
		got := first.pod.Request(cmp.Or(step.Method, http.MethodGet), step.Path, slices.Concat(step.Headers, carried)...)
		got.Header.Del("Date")
		got.Header.Del("Content-Length")
		reply[step.Path] = got
		if step.Yields != "" {
			carried = append(carried, step.Yields+": "+got.Body)
		}
	}

	subjects := []*subject{b.reference("net/http", bareServer, reply, calls)}
	if findNginx() != "" {
		subjects = append(subjects, b.reference("nginx", nginxServer, reply, calls))
	}
	return subjects
}

func (b *bench) reference(name string, server func(*lab.Lab, replies) *lab.Cmd, reply replies, calls []call) *subject {
	l := lab.New(b.t)
	b.addDNAT(l.Node)
	cmd := server(l, reply)
	var complaints lab.Transcript
	cmd.Stderr = &complaints
	if err := cmd.Start(); err != nil {
		b.t.Fatalf("start %s: %v", name, err)
	}
	s := &subject{name: name, pid: cmd.Process.Pid}
	for _, c := range calls {
		c.pod, c.request = l.AddPod(c.pod.Name), calls[0].request
		s.calls = append(s.calls, c)
	}
	lab.Eventually(b.t, func() error {
		got, err := s.calls[0].pod.Try(context.Background(), http.MethodGet, calls[0].request.Path)
		if err != nil {
			return fmt.Errorf("%s does not answer: %w\n%s", name, err, &complaints)
		}
		if got.Body != reply[calls[0].request.Path].Body {
			b.t.Fatalf("%s does not give the proxy's reply: %v", name, got)
		}
		return nil
	})
	return s
}

// addDNAT sends pods' requests to a server on the node, as kube2iam's rule does.
func (b *bench) addDNAT(node *lab.Namespace) {
	const destinationAddress, destinationPort = 16, 2 // offsets in their headers
	conn := &nftables.Conn{NetNS: node.FD()}
	table := conn.AddTable(&nftables.Table{Name: "reference", Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{
		Name: "prerouting", Table: table, Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
	})
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destinationAddress, Len: 4},
		&expr.Cmp{Register: 1, Data: addressBytes(lab.MetadataIPv4)},
		&expr.Meta{Register: 1, Key: expr.MetaKeyL4PROTO},
		&expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: destinationPort, Len: 2},
		&expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(80)},
		&expr.Immediate{Register: 1, Data: addressBytes(lab.NodeIPv4)},
		&expr.Immediate{Register: 2, Data: binaryutil.BigEndian.PutUint16(referencePort)},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2},
	}})
	if err := conn.Flush(); err != nil {
		b.t.Fatalf("add the reference's DNAT rule: %v", err)
	}
}

func bareServer(l *lab.Lab, reply replies) *lab.Cmd {
	return helper(l.Node, bareHelper, reply)
}

// serveBare is the least that net/http can do to send a reply.
func serveBare(all replies) error {
	bodies := map[string][]byte{}
	for target, reply := range all {
		bodies[target] = []byte(reply.Body)
		if len(reply.Body) > 2048 { // past which net/http would send chunks
			reply.Header.Set("Content-Length", strconv.Itoa(len(reply.Body)))
		}
	}
	return http.ListenAndServe(listenAddress(), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		maps.Copy(w.Header(), all[r.RequestURI].Header)
		_, _ = w.Write(bodies[r.RequestURI])
	}))
}

func findNginx() string {
	for _, name := range []string{"nginx", "/usr/sbin/nginx"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// nginxServer runs one nginx process, which answers from memory.
func nginxServer(l *lab.Lab, all replies) *lab.Cmd {
	var locations strings.Builder
	for target, reply := range all {
		path, _, _ := strings.Cut(target, "?")
		fmt.Fprintf(&locations, "location = %s { %s }", nginxString(path), nginxReply(reply))
	}
	config := l.WriteFile("nginx.conf", fmt.Sprintf(`
daemon off; master_process off; user root; pid nginx.pid; error_log stderr;
events { worker_connections 1024; }
http {
  access_log off; server_tokens off; keepalive_requests 1000000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server { listen %s; %s }
}`, listenAddress(), &locations))
	return l.Node.Command(findNginx(), "-e", "stderr", "-p", l.Dir, "-c", config)
}

func nginxReply(reply lab.Reply) string {
	var headers strings.Builder
	for name := range reply.Header {
		if name != "Content-Type" && name != "Server" {
			fmt.Fprintf(&headers, "add_header %s %s;", name, nginxString(reply.Header.Get(name)))
		}
	}
	// A parameter holds 4 KiB at most, so a long body goes in by variables.
	var pieces, body strings.Builder
	for piece := range slices.Chunk([]byte(reply.Body), 2000) {
		variable := fmt.Sprintf("piece%d", pieces.Len())
		fmt.Fprintf(&pieces, "set $%s %s;", variable, nginxString(string(piece)))
		body.WriteString("${" + variable + "}")
	}
	return fmt.Sprintf(`default_type %s; %s %s return 200 "%s";`, nginxString(reply.Header.Get("Content-Type")), &headers, &pieces, &body)
}

func nginxString(text string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text) + `"`
}
