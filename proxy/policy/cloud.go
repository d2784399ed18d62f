package policy

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// clouds lists the clouds in which a rule can name identities.
var clouds = []cloud{awsCloud{}, azureCloud{}, gcpCloud{}}

// cloud is all that the policy knows of one cloud. To add a cloud, write its file, give it
// a field of Rule and an entry in clouds, and add its annotations to Sources.
type cloud interface {
	spec() *cloudSpec
	// parse reads the cloud's key into the rule.
	parse(r *fileReader, f field, rule *Rule)
	// identities lists what the rule names in the cloud.
	identities(rule *Rule) []Identity
	// grant puts the rule's identities into the candidate.
	grant(c *candidate, p *Policy, rule *Rule, pod *Pod, env Env) *providers.Refusal
	// review warns of what is valid in the rule but probably not meant.
	review(warnings *problemList, rule *Rule)
}

// cloudSpec is the part of a cloud that is data.
type cloudSpec struct {
	// section has the cloud's name, which is also its key in a rule, and the keys under it.
	section
	// example is that key with a value, for a fix to show. A via may go in place of %s.
	example string
	// exchangeVias are the values of via that exchange a service account token. Only they
	// work where the cloud is federated.
	exchangeVias []providers.Via
	// annotations may name an identity. The first that a pod has decides.
	annotations []annotation
	// annotationPrefixes are the domains of all the annotations that are read.
	annotationPrefixes []string
	// tokenVariables give the cloud's SDKs a token to exchange by themselves.
	tokenVariables []string
	// normalizePattern checks an entry of mayClaim, which Glob matches against Identity.Name.
	normalizePattern normalizer
	// complete turns a short name or pattern into a full one, such as a role's name into
	// its ARN, and fills it in for a pod. It is nil in a cloud that has no short names.
	complete func(string, *Pod, Env) (string, *providers.Refusal)
	// bases lists the prefixes with which complete could turn a short name into the given
	// full name. It returns nothing for a short name.
	bases func(name string) []string
	// pathSyntax matches the paths that allowPaths can open, and pathHint says how they start.
	pathSyntax *regexp.Regexp
	pathHint   string
}

// Identity is what the identities of all clouds have in common.
type Identity struct {
	Via providers.Via
	// Name is a role, a client id or the like. It is empty with ViaNode.
	Name string
}

// label is the identity as mayClaim and reports name it.
func (id Identity) label() string { return cmp.Or(id.Name, string(id.Via)) }

// resolve completes a name or a pattern of the policy, and fills it in for the pod.
func (spec *cloudSpec) resolve(text string, pod *Pod, env Env) (string, *providers.Refusal) {
	if spec.complete == nil {
		return fillFor(text, pod), nil
	}
	return spec.complete(text, pod, env)
}

// inAnySpelling reports whether two names could be related. If one is short and the other
// full, it tries each base that could complete the short name, since the real base is not
// known while a file is loaded.
func (spec *cloudSpec) inAnySpelling(a, b string, related func(a, b string) bool) bool {
	if spec.bases == nil {
		return related(a, b)
	}
	basesA, basesB := spec.bases(a), spec.bases(b)
	if (len(basesA) == 0) == (len(basesB) == 0) {
		return related(a, b)
	}
	return slices.ContainsFunc(basesA, func(base string) bool { return related(a, base+b) }) ||
		slices.ContainsFunc(basesB, func(base string) bool { return related(base+a, b) })
}

// cloudNamed returns nil for a cloud that the policy does not know.
func cloudNamed(name providers.CloudName) cloud {
	for _, c := range clouds {
		if c.spec().name == string(name) {
			return c
		}
	}
	return nil
}

// Knows reports whether a policy can name identities in a cloud.
func Knows(name providers.CloudName) bool { return cloudNamed(name) != nil }

func cloudNames() []string {
	var names []string
	for _, c := range clouds {
		names = append(names, c.spec().name)
	}
	return names
}

// ExchangesToken reports whether a via needs a service account token, and not the node's
// metadata service.
func ExchangesToken(via providers.Via) bool {
	return slices.ContainsFunc(clouds, func(c cloud) bool { return slices.Contains(c.spec().exchangeVias, via) })
}

// ReadsAnnotation reports whether a decision may depend on an annotation.
func ReadsAnnotation(key string) bool {
	prefix, _, _ := strings.Cut(key, "/")
	return slices.ContainsFunc(clouds, func(c cloud) bool { return slices.Contains(c.spec().annotationPrefixes, prefix) })
}

// IsTokenVariable reports whether an environment variable gives some cloud's
// SDKs a token to exchange by themselves.
func IsTokenVariable(name string) bool {
	return slices.ContainsFunc(clouds, func(c cloud) bool { return slices.Contains(c.spec().tokenVariables, name) })
}
