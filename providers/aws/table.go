package aws

import (
	"net"
	"net/netip"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// row gives paths, without their version, a class. A path that ends in a slash
// is a listing; parents that no row names are listings of class changing.
// Segments in capitals are the placeholders below.
type row struct {
	class paths.Class
	group providers.PathGroup
	under string
	names string
}

const (
	iamDir         = "meta-data/iam/"
	iamInfo        = iamDir + "info"
	credentialsDir = iamDir + "security-credentials/"
	extendedDir    = iamDir + "security-credentials-extended/"
	documentPath   = "dynamic/instance-identity/document"
	partitionPath  = "meta-data/services/partition"
	regionPath     = "meta-data/placement/region"
	zonePath       = "meta-data/placement/availability-zone"
	tokenPath      = "api/token"

	// rolePlaceholder stands for the whole rest of a path, since kube2iam's
	// clients may name a role by its path or ARN. It never goes upstream.
	rolePlaceholder = "ROLE"
)

func rows() []row {
	return []row{
		{class: paths.Static, under: "meta-data/", names: `ami-id ami-launch-index ami-manifest-path ancestor-ami-ids
			hibernation/configured hostname instance-id instance-life-cycle instance-type kernel-id local-hostname local-ipv4
			mac outpost-arn product-codes profile ramdisk-id reservation-id services/domain services/partition system`},
		{class: paths.Static, under: "meta-data/placement/", names: `availability-zone availability-zone-id
			group-name host-id partition-number region`},
		{class: paths.Static, under: "meta-data/block-device-mapping/", names: "ami root swap EBS EPHEMERAL"},
		{class: paths.Static, names: documentPath},

		{class: paths.Changing, under: "meta-data/", names: `instance-action ipv6 public-hostname public-ipv4
			security-groups autoscaling/target-lifecycle-state elastic-gpus/associations/ID
			elastic-inference/associations/ID events/maintenance/history events/maintenance/scheduled
			events/recommendations/rebalance metrics/vhostmd spot/instance-action spot/termination-time`},
		{class: paths.Changing, under: "meta-data/network/interfaces/macs/MAC/", names: `device-number interface-id
			ipv4-associations/IP ipv4-prefix ipv6-prefix ipv6s local-hostname local-ipv4s local-ipv6s mac
			network-card network-card-index owner-id public-hostname public-ipv4s security-group-ids security-groups subnet-id
			subnet-ipv4-cidr-block subnet-ipv6-cidr-blocks vpc-id vpc-ipv4-cidr-block vpc-ipv4-cidr-blocks
			vpc-ipv6-cidr-blocks`},
		{class: paths.Changing, names: "dynamic/fws/instance-monitoring"},

		{class: paths.Identity, names: iamDir + " " + iamInfo},
		{class: paths.Identity, names: credentialsDir + " " + credentialsDir + rolePlaceholder},
		{class: paths.Identity, names: extendedDir + " " + extendedDir + rolePlaceholder},

		{class: paths.Sensitive, group: providers.GroupUserData, names: "user-data"},
		{class: paths.Sensitive, group: providers.GroupPublicKeys, under: "meta-data/",
			names: "public-keys/ public-keys/N/ public-keys/N/openssh-key"},
		{class: paths.Sensitive, group: providers.GroupTags, under: "meta-data/",
			names: "tag-sets/ tag-sets/instance tags/ tags/instance/ tags/instance/KEY"},
		{class: paths.Sensitive, group: providers.GroupSignedIdentity, under: "dynamic/instance-identity/",
			names: "dsa2048 pkcs7 rsa2048 signature"},

		{class: paths.Never, names: "meta-data/identity-credentials/ api/ " + tokenPath},
	}
}

// placeholder returns the test for a variable segment, or nil for a literal.
// The tests in static paths accept few values, which bounds the static cache.
func placeholder(name string) func(segment string) bool {
	numbered := func(prefix string) func(string) bool {
		return func(s string) bool {
			n, ok := strings.CutPrefix(s, prefix)
			return ok && (paths.Shaped(n, "0") || paths.Shaped(n, "00") && n[0] != '0')
		}
	}
	switch name {
	case "N":
		return numbered("")
	case "EBS":
		return numbered("ebs")
	case "EPHEMERAL":
		return numbered("ephemeral")
	case "MAC":
		return func(s string) bool {
			_, err := net.ParseMAC(s)
			return err == nil && len(s) == len("00:00:00:00:00:00") && s[2] == ':'
		}
	case "IP":
		return func(s string) bool {
			addr, err := netip.ParseAddr(s)
			return err == nil && addr.Is4()
		}
	case "ID", "KEY":
		return plainSegment
	}
	return nil
}

// entry is one path of the table, and a node of its tree.
type entry struct {
	// name is the path without its version, placeholders included.
	name  string
	class paths.Class
	group providers.PathGroup
	// upstream is the path to ask for; it is empty below a placeholder.
	upstream string

	literals  map[string]*entry
	variables []*entry
	accepts   func(segment string) bool
	// role takes the rest of the path.
	role *entry
}

func (e *entry) listing() bool { return e.name == "" || strings.HasSuffix(e.name, "/") }

// table gives every path its class.
type table struct {
	// root is the listing of one version.
	root *entry
}

func newTable() table {
	root := &entry{class: paths.Changing, upstream: latestPrefix}
	for _, r := range rows() {
		for name := range strings.FieldsSeq(r.names) {
			at := root
			for segment := range strings.SplitAfterSeq(r.under+name, "/") {
				if segment != "" {
					at = at.add(segment)
				}
			}
			at.class, at.group = r.class, r.group
		}
	}
	return table{root}
}

// add returns the child for a segment, which keeps a directory's slash.
func (e *entry) add(segment string) *entry {
	name := strings.TrimSuffix(segment, "/")
	if child := e.literals[name]; child != nil {
		return child
	}
	for _, child := range e.variables {
		if child.name == e.name+segment {
			return child
		}
	}
	child := &entry{name: e.name + segment, class: paths.Changing, accepts: placeholder(name)}
	switch {
	case name == rolePlaceholder:
		e.role = child
	case child.accepts != nil:
		e.variables = append(e.variables, child)
	default:
		if e.upstream != "" {
			child.upstream = e.upstream + segment
		}
		if e.literals == nil {
			e.literals = map[string]*entry{}
		}
		e.literals[name] = child
	}
	return child
}
