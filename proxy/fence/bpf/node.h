// Telling the node's own packets from everyone else's.
//
// The simple tests are all wrong. Packets from macvlan and netkit have no
// ingress link, a pod's mark arrives intact, and a pod can send from the node's
// address. Only the sending socket tells, by the network namespace that it is in.

#pragma once

#include <linux/bpf.h>
#include <stdbool.h>
#include <stddef.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline

// A socket with an entry here is known to be the node's.
struct {
	__uint(type, BPF_MAP_TYPE_SK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, __u32);
} node_sockets SEC(".maps");

// find_in_node returns the socket that the node's namespace has under the
// sender's own addresses. Those of the packet may have been translated.
INLINE struct bpf_sock *find_in_node(struct __sk_buff *skb, struct bpf_sock *sender, bool ipv6)
{
	struct bpf_sock_tuple tuple = {};
	if (!ipv6) {
		tuple.ipv4.saddr = sender->dst_ip4;
		tuple.ipv4.daddr = sender->src_ip4;
		tuple.ipv4.sport = sender->dst_port;
		tuple.ipv4.dport = bpf_htons(sender->src_port);
		barrier(); // or the compiler merges the families' reads, with offsets that the verifier refuses
		return bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	}
#pragma unroll
	for (int i = 0; i < 4; i++) {
		tuple.ipv6.saddr[i] = sender->dst_ip6[i];
		tuple.ipv6.daddr[i] = sender->src_ip6[i];
	}
	tuple.ipv6.sport = sender->dst_port;
	tuple.ipv6.dport = bpf_htons(sender->src_port);
	return bpf_sk_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
}

// is_from_node reports whether the sender is the very socket that the node has
// under those addresses. Pointers cannot be compared here, and a pod can give a
// socket of its own the same addresses and sequence numbers. So it tags the
// node's socket, and then looks for the tag on the sender.
INLINE bool is_from_node(struct __sk_buff *skb, bool ipv6)
{
	struct bpf_sock *sender = skb->sk;
	if (!sender || !(sender = bpf_sk_fullsock(sender)))
		return false;
	if (bpf_sk_storage_get(&node_sockets, sender, NULL, 0))
		return true;
	struct bpf_sock *found = find_in_node(skb, sender, ipv6);
	if (!found)
		return false;
	bpf_sk_storage_get(&node_sockets, found, NULL, BPF_SK_STORAGE_GET_F_CREATE);
	bpf_sk_release(found);
	return bpf_sk_storage_get(&node_sockets, sender, NULL, 0);
}
