package aws

import (
	"regexp"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// row gives a class to a list of paths, which are written without their version. A path that ends
// in a slash is a listing. A parent that no row names is a listing of the class Changing. Segments
// in capitals are the placeholders below.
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

// placeholders match the variable segments, in lower case. The placeholders in static paths match
// few values, which bounds the static cache.
var placeholders = map[string]func(segment string) bool{
	"N":         regexp.MustCompile(`^[1-9]?\d$`).MatchString,
	"EBS":       regexp.MustCompile(`^ebs[1-9]?\d$`).MatchString,
	"EPHEMERAL": regexp.MustCompile(`^ephemeral[1-9]?\d$`).MatchString,
	"MAC":       regexp.MustCompile(`^[0-9a-f]{2}(:[0-9a-f]{2}){5}$`).MatchString,
	"IP":        regexp.MustCompile(`^\d{1,3}(\.\d{1,3}){3}$`).MatchString,
	"ID":        plainSegment,
	"KEY":       plainSegment,
}

// entry is one path of the table, and a node of its tree.
type entry struct {
	// name is the path without its version, placeholders included.
	name  string
	class paths.Class
	group providers.PathGroup
	// upstream is the path to ask for; it is empty where the path has a variable segment.
	upstream string
	// children are keyed by their last segment, without a directory's slash.
	children map[string]*entry
}

// tree holds the table. Its root is the listing of one version.
var tree = buildTree()

func buildTree() *entry {
	root := &entry{class: paths.Changing, upstream: latestPrefix, children: map[string]*entry{}}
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
	return root
}

// add returns the child for a segment, which ends in a slash if it is a directory.
func (e *entry) add(segment string) *entry {
	key := strings.TrimSuffix(segment, "/")
	if e.children[key] == nil {
		e.children[key] = &entry{name: e.name + segment, class: paths.Changing, children: map[string]*entry{}}
		if e.upstream != "" && placeholders[key] == nil {
			e.children[key].upstream = e.upstream + segment
		}
	}
	return e.children[key]
}

func (e *entry) listing() bool { return e.name == "" || strings.HasSuffix(e.name, "/") }
