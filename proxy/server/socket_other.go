//go:build !linux

package server

import "net"

type transfer struct{}

func unacknowledged(*net.TCPConn) (queued int, open bool) { return 0, false }
