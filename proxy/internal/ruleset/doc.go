// Package ruleset reads firewall rules from the kernel, whoever wrote them and
// with whichever tool. Of a legacy iptables rule it gives the destination, the
// matches and the target, in nftables' terms.
//
// The nftables library gives up on a whole chain at a rule that it cannot
// decode, and skips expressions that it does not know. Here both stay visible,
// and rules are streamed, since kube-proxy writes them by the ten thousand.
package ruleset
