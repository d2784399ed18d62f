package load

import (
	"errors"
	"io"
	"net"
	"time"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/lab"
)

// bulkSize fills one of the large packets that the kernel makes of a TCP stream. A
// whole 64 KiB would need a second, tiny packet, which a stream does not send.
const bulkSize = 60 << 10

// otherTraffic measures what the proxy's rules cost packets that are not for it. On
// a pod's loopback they pass the pod's rules. Between a pod and another machine they
// also pass the fence, and the uplink guard if the lab has root.
func otherTraffic(b *bench) {
	plain, served := lab.New(b.t), b.newNode(b.usual(aws, 1))
	served.calls(credentials()) // which shows that the pod has the proxy's rules
	pods := []*lab.Pod{plain.AddPod("plain"), served.callers[0]}

	for _, kind := range []struct {
		name, unit string
		connect    func(pod, peer *lab.Namespace, address string) flow
		size       int
		perMessage float64 // in the unit
		aim        float64
	}{
		{"bulk TCP", "MiB a second", b.connectTCP, bulkSize, mebibytes(bulkSize), 0.98},
		{"small UDP packets", "packets a second", b.connectUDP, 64, 1, 0.93},
	} {
		for _, path := range []struct {
			name, address string
			peers         []*lab.Namespace
		}{
			{"inside the pod", "127.0.0.1", []*lab.Namespace{pods[0].Namespace, pods[1].Namespace}},
			{"to another machine", lab.GatewayIPv4, []*lab.Namespace{plain.Cloud, served.lab.Cloud}},
		} {
			rates := make([][]float64, len(pods))
			for range b.Rounds {
				// One connection can stay a few percent faster than its twin, so each round has new ones.
				var flows []flow
				for i, pod := range pods {
					flows = append(flows, kind.connect(pod.Namespace, path.peers[i], path.address))
				}
				for i, rate := range b.alternate(flows, make([]byte, kind.size)) {
					rates[i] = append(rates[i], rate*kind.perMessage)
					flows[i].close()
				}
				b.tick()
			}
			measure := kind.name + " " + path.name + ", " + kind.unit
			b.record(measure, "no proxy", rates[0], rates[0], nil)
			b.record(measure, proxyName, rates[1], rates[0], atLeast(kind.aim))
		}
	}
}

// flow is both ends of a connection.
type flow [2]net.Conn

func (f flow) close() { _, _ = f[0].Close(), f[1].Close() }

func (b *bench) connectTCP(pod, peer *lab.Namespace, address string) flow {
	listener := peer.Listen(address + ":0")
	near := pod.Dial(listener.Addr().String())
	far, err := listener.Accept()
	if err != nil {
		b.t.Fatalf("accept a connection from %s: %v", pod.Name, err)
	}
	return flow{near, far}
}

func (b *bench) connectUDP(pod, peer *lab.Namespace, address string) (f flow) {
	target := &net.UDPAddr{IP: net.ParseIP(address), Port: 5001}
	err := pod.Do(func() (err error) {
		f[0], err = net.DialUDP("udp", nil, target)
		return err
	})
	if err == nil {
		err = peer.Do(func() (err error) {
			f[1], err = net.DialUDP("udp", target, f[0].LocalAddr().(*net.UDPAddr))
			return err
		})
	}
	if err != nil {
		b.t.Fatalf("open UDP sockets in %s and %s: %v", pod.Name, peer.Name, err)
	}
	return f
}

// slicesPerTurn is how often the flows change places within a round. They differ by
// a few percent, which is less than the machine's speed drifts in a whole turn.
const slicesPerTurn = 50

// alternate returns each flow's messages a second, as the median of its slices.
func (b *bench) alternate(flows []flow, message []byte) (medians []float64) {
	rates := make([][]float64, len(flows))
	for range slicesPerTurn {
		for i, f := range flows {
			rate, err := f.bounce(message, b.Duration/2/slicesPerTurn)
			if err != nil {
				b.t.Fatalf("send from %v to %v: %v", f[0].LocalAddr(), f[1].LocalAddr(), err)
			}
			rates[i] = append(rates[i], rate)
		}
	}
	for _, series := range rates {
		medians = append(medians, spreadOf(series).Median)
	}
	return medians
}

// bounce sends a message back and forth, and returns how many arrived a second. The
// kernel delivers each during the write, so one goroutine does all the work and never
// waits. No idle time hides what the rules cost.
func (f flow) bounce(message []byte, duration time.Duration) (float64, error) {
	deadline := time.Now().Add(duration + lab.Patience)
	if err := errors.Join(f[0].SetDeadline(deadline), f[1].SetDeadline(deadline)); err != nil {
		return 0, err
	}
	began, sent := time.Now(), 0
	for ; sent < 2 || time.Since(began) < duration; sent++ {
		if _, err := f[sent%2].Write(message); err != nil {
			return 0, err
		}
		if _, err := io.ReadFull(f[1-sent%2], message); err != nil {
			return 0, err
		}
	}
	return float64(sent) / time.Since(began).Seconds(), nil
}
