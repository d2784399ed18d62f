package policy

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// cloud is all that the policy knows of one cloud. To add one, write its file,
// and give it a field of Rule and a place in clouds.
type cloud interface {
	spec() *cloudSpec
	// parse reads the cloud's key into the rule.
	parse(r *fileReader, f field, rule *Rule)
	// identities lists what the rule names in the cloud.
	identities(rule *Rule) []Identity
	// grant puts the rule's identities into the candidate.
	grant(c *candidate, p *Policy, rule *Rule, pod *Pod, env Env) *providers.Refusal
	// review warns of what is valid in the rule but probably not meant.
	review(r *fileReader, rule *Rule)
}

// vocabulary is a cloud's names for things.
type cloudSpec struct {
	// section is named after the cloud, as is its key in a rule.
	section
	// example is that key with a value, for a fix to show. A via may go in place of %s.
	example string
	// exchanges are the ways that exchange a service account token. Only they
	// work where the cloud is federated.
	exchangeVias []providers.Via
	// annotations may name an identity. The first that a pod has decides.
	annotations []annotation
	// prefixes are those of every annotation that is read.
	annotationPrefixes []string
	// tokenVariables give the cloud's SDKs a token to exchange by themselves.
	tokenVariables []string
	// pattern checks an entry of mayClaim, which Glob matches against Identity.Name.
	normalizePattern normalizer
	// complete makes a name or a pattern whole, and fills it for a pod. It is nil if every name is whole.
	complete func(string, *Pod, Env) (string, *providers.Refusal)
	// bases lists what complete might put before a short name to reach a whole one,
	// and nothing for a short one.
	bases func(name string) []string
	// paths matches what allowPaths can open, if anything, and root starts such a path.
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

// resolve gives the name or pattern that a text of the policy stands for.
func (spec *cloudSpec) resolve(text string, pod *Pod, env Env) (string, *providers.Refusal) {
	if spec.complete == nil {
		return fillFor(text, pod), nil
	}
	return spec.complete(text, pod, env)
}

// inAnySpelling reports whether a relation could hold between two names, once a short
// one is completed in a way that is not known yet.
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

func (r *Rule) clouds() []cloud {
	return slices.DeleteFunc(slices.Clone(clouds), func(c cloud) bool { return len(c.identities(r)) == 0 })
}

// Clouds lists those in which the rule names an identity.
func (r *Rule) Clouds() []providers.CloudName {
	var names []providers.CloudName
	for _, c := range r.clouds() {
		names = append(names, providers.CloudName(c.spec().name))
	}
	return names
}

// Identities lists what the rule names in a cloud.
func (r *Rule) Identities(name providers.CloudName) []Identity {
	if c := cloudNamed(name); c != nil {
		return c.identities(r)
	}
	return nil
}

// uses reports whether the rule reaches an identity in any cloud in such a way.
func (r *Rule) uses(wanted func(providers.Via) bool) bool {
	return slices.ContainsFunc(clouds, func(c cloud) bool {
		return slices.ContainsFunc(c.identities(r), func(id Identity) bool { return wanted(id.Via) })
	})
}

// ExchangesToken reports whether a way to an identity needs a service account
// token, and not the node's metadata service.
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
