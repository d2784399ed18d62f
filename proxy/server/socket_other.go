//go:build !linux

package server

// Only Linux says what a socket has yet to deliver.

func (socket) unacknowledged() int { return 0 }

func (socket) isConnected() bool { return true }
