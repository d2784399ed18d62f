package migrate

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/cmd/internal/inventory"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

var accountARN = regexp.MustCompile(`arn:aws[a-z-]*:iam::\d{12}:role/`)

// sensitiveAWSPaths has, for each group of allowPaths, the paths by which to
// tell whether an old tool relays it.
var sensitiveAWSPaths = map[providers.PathGroup][]string{
	providers.GroupUserData:   {"/latest/user-data"},
	providers.GroupPublicKeys: {"/latest/meta-data/public-keys/0/openssh-key"},
	providers.GroupTags:       {"/latest/meta-data/tags/instance/Name"},
	providers.GroupUnlisted:   {"/latest/meta-data/a-path-that-no-table-lists"},
	providers.GroupSignedIdentity: {
		"/latest/dynamic/instance-identity/signature", "/latest/dynamic/instance-identity/pkcs7", "/latest/dynamic/instance-identity/rsa2048",
	},
}

// newAWSTool starts on what kube2iam and kiam share. It reports whether the
// base ARN is certain.
func newAWSTool(c *cluster, source policy.Sources, base string, options Options) (*oldTool, bool) {
	t := &oldTool{env: policy.Env{Cloud: providers.AWS, Sources: source}}
	t.values.TokenlessCredentials = true
	t.note("Sessions will be named NAMESPACE@SERVICEACCOUNT. Check trust policies and CloudTrail queries that test the session's name.")
	t.note("The node's own credentials under identity-credentials/ are never served.")
	base = withSlash(base)
	t.values.AWS.BaseRoleARN = base
	if t.env.BaseRoleARN = cmp.Or(base, options.BaseRoleARN); t.env.BaseRoleARN != "" {
		return t, true
	}
	t.env.BaseRoleARN = c.commonestAccount()
	t.note("The nodes' account is not recorded in the cluster, so bare role names were taken to be under %s. For an exact plan, run again with --aws-base-role-arn.", t.env.BaseRoleARN)
	return t, false
}

// commonestAccount guesses the base ARN from the whole ARNs in annotations.
func (c *cluster) commonestAccount() string {
	counts := map[string]int{inventory.UnknownBase: 0}
	count := func(texts ...string) {
		for _, account := range accountARN.FindAllString(strings.Join(texts, " "), -1) {
			counts[account]++
		}
	}
	for _, namespace := range c.Namespaces {
		count(namespace.Annotations[policy.AnnotationAllowedRoles], namespace.Annotations[policy.AnnotationPermitted])
	}
	for _, p := range c.Pods {
		count(p.Metadata.Annotations[policy.AnnotationRole])
	}
	return slices.MaxFunc(slices.Sorted(maps.Keys(counts)), func(a, b string) int { return cmp.Compare(counts[a], counts[b]) })
}

func withSlash(base string) string {
	if base == "" {
		return ""
	}
	return strings.TrimSuffix(base, "/") + "/"
}

func complete(base, role string) string {
	if policy.IsARN(role) {
		return role
	}
	return base + role
}

// search reports whether an expression from an annotation is found in the text.
func search(expression, text string) bool {
	if policy.CheckRegexp(expression) != nil {
		return false
	}
	found, err := regexp.MatchString(expression, text)
	return err == nil && found
}

// relayedPaths turns an expression for the paths that a tool relays into allowPaths.
func relayedPaths(expression string) []string {
	var allowed []string
	for group, paths := range sensitiveAWSPaths {
		relayed := slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return !search(expression, path) })
		if len(relayed) == len(paths) {
			relayed = []string{string(group)}
		}
		allowed = append(allowed, relayed...)
	}
	return allowed
}
