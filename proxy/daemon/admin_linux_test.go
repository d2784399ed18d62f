package daemon

import (
	"net"
	"net/http"
	"testing"
)

func TestConnectionsFromOtherAddressesMakeRoomForEachOtherAndNeverDisplaceTheNodes(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() { _ = serveHTTP(listener, http.NotFoundHandler()) }()
	dial := func(from string) net.Conn {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	answered := func(conn net.Conn) bool {
		_, _ = conn.Write([]byte("GET / HTTP/1.0\r\n\r\n"))
		size, _ := conn.Read(make([]byte, 1))
		return size > 0
	}

	probe, oldest, newest := dial("127.0.0.1"), dial("127.0.0.2"), net.Conn(nil)
	for range maxRemoteConns {
		newest = dial("127.0.0.2")
	}

	if !answered(newest) || !answered(probe) || answered(oldest) {
		t.Error("the connection that made room is not the oldest from another address")
	}
}
