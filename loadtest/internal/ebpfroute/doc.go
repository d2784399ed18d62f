// Package ebpfroute is a stand-in for a network plugin that routes in eBPF, as
// Cilium's host routing does: pods' requests to the cloud's link-local services
// reach the uplink without passing netfilter.
package ebpfroute

//go:generate ../../../.ci/compile-bpf ./route.c route_bpfel.o
