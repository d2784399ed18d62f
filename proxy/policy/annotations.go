package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// Sources is a set of the kinds of annotation that may name an identity.
type Sources uint8

// These are the kinds of annotation, in the order of sourceNames.
const (
	IRSA Sources = 1 << iota
	WorkloadIdentity
	Kube2iam
	Kiam
	AADPodIdentity
	GKE
)

// DefaultSources leaves out aad-pod-identity, since whoever may write a binding
// can take any identity on the VM.
const DefaultSources = IRSA | WorkloadIdentity | Kube2iam | Kiam

// sourceNames are the values of --annotations.
var sourceNames = []string{"irsa", "workload-identity", "kube2iam", "kiam", "aad-pod-identity", "gke"}

// ParseSources reads the values of --annotations, each of which may be a list.
func ParseSources(values []string) (Sources, error) {
	names := strings.Fields(strings.ReplaceAll(strings.ToLower(strings.Join(values, " ")), ",", " "))
	var sources Sources
	for _, name := range names {
		if i := slices.Index(sourceNames, name); i >= 0 {
			sources |= 1 << i
		} else if name != "none" {
			return 0, fmt.Errorf("unknown annotation source %s; %s", quote(name), suggest(name, slices.Concat(sourceNames, []string{"none"})))
		}
	}
	if len(names) == 0 || sources != 0 && slices.Contains(names, "none") {
		return 0, errors.New(`list the annotation sources to read, or write "none" alone to read no annotations`)
	}
	return sources, nil
}

// Has reports whether any of the wanted sources is in the set.
func (s Sources) Has(wanted Sources) bool { return s&wanted != 0 }

// Names lists the set as --annotations takes it.
func (s Sources) Names() []string {
	if s == 0 {
		return []string{"none"}
	}
	var names []string
	for i, name := range sourceNames {
		if s.Has(1 << i) {
			names = append(names, name)
		}
	}
	return names
}

// maxAnnotation is the longest value that is read. The watch of the API server cuts longer
// values.
const maxAnnotation = 16 << 10

var errTooLong = errors.New("is longer than the limit of 16 KiB")

// annotation is an annotation or label that names an identity.
type annotation struct {
	// The annotation is read only if --annotations lists any of these sources.
	sources Sources
	on      place
	key     string
	// skip is the key of the pod annotation that makes the cloud's webhook leave out some containers.
	skip string
	// homeOnly is set if only the node's metadata service can serve the identity.
	homeOnly bool
	// normalize checks the value, and claim then puts its identity into the candidate.
	normalize normalizer
	claim     func(c *candidate, value string, pod *Pod, env Env) *providers.Refusal
}

// place says which object has an annotation, in the words that messages use.
type place string

const (
	onServiceAccount place = "service account annotation"
	onPod            place = "pod annotation"
	inLabels         place = "pod label"
	onNamespace      place = "namespace annotation"
)

func (on place) lookUp(pod *Pod, key string) (value string, found bool) {
	switch on {
	case onServiceAccount:
		value, found = pod.ServiceAccountAnnotations[key]
	case onPod:
		value, found = pod.Annotations[key]
	case inLabels:
		value, found = pod.Labels[key], pod.Labels[key] != ""
	}
	return value, found
}

// whyIgnored says why the annotation does not count, or is empty if it does.
func (a *annotation) whyIgnored(env Env) string {
	switch {
	case a.homeOnly && env.Federated:
		return fmt.Sprintf("the node is not in %s", env.Cloud)
	case !env.Sources.Has(a.sources):
		return "--annotations lacks " + strings.Join(a.sources.Names(), " and ")
	}
	return ""
}

// candidate returns the identity that the annotation names. It is nil if the pod lacks the
// annotation, or the annotation is ignored.
func (a *annotation) candidate(pod *Pod, env Env) *candidate {
	value, found := a.on.lookUp(pod, a.key)
	if !found || a.whyIgnored(env) != "" {
		return nil
	}
	c := &candidate{source: string(a.on) + " " + a.key}
	switch skipped := pod.Annotations[a.skip]; {
	case len(skipped) > maxAnnotation || strings.TrimSpace(skipped) != "":
		c.withheld = true
		c.refusal = noIdentity("the pod has %s, and its containers share one address, so none of them gets the identity of %s", a.skip, a.key).
			WithFix("remove %s from the pod, or give the whole pod an identity with a rule in the policy", a.skip)
	case value == "" && a.on == onServiceAccount:
		c.withheld, c.refusal = true, malformed(a.on, a.key, "", errors.New("is empty"))
	default:
		if value, c.refusal = a.on.read(pod, a.key, a.normalize); c.refusal == nil {
			c.refusal = a.claim(c, value, pod, env)
		}
	}
	return c
}

// annotated returns the identities that the pod's annotations name, or nil if there are none.
func (target *cloud) annotated(pod *Pod, env Env) *candidate {
	var withheld *candidate
	for _, a := range target.annotations {
		c := a.candidate(pod, env)
		if c != nil && !c.withheld {
			return c
		}
		// A withheld annotation gives way to a later annotation, because under the old tools the pod's
		// containers used that later annotation too. It does not give way to a fallback rule.
		withheld = cmp.Or(withheld, c)
	}
	return withheld
}

// overridden describes the pod's annotations that ask for an identity that the rule does
// not give.
func (target *cloud) overridden(granted *candidate, pod *Pod, env Env) []string {
	given := func(id string) bool { return slices.Contains(granted.identities, id) }
	var notes []string
	for _, a := range target.annotations {
		if c := a.candidate(pod, env); c != nil && !c.withheld && (len(c.identities) == 0 || !every(c.identities, given)) {
			value, _ := a.on.lookUp(pod, a.key)
			notes = append(notes, fmt.Sprintf("the %s %s asks for %s, but %s overrides it; remove it, or give that rule fallback: true", a.on, a.key, quote(value), granted.source))
		}
	}
	return notes
}

// read returns an annotation's value in its normal form.
func (on place) read(pod *Pod, key string, normalize normalizer) (string, *providers.Refusal) {
	value, _ := on.lookUp(pod, key)
	if len(value) > maxAnnotation {
		return "", malformed(on, key, value, errTooLong)
	}
	normal, err := normalize(strings.TrimSpace(value))
	if err != nil {
		return "", malformed(on, key, value, err)
	}
	return normal, nil
}

// readOptional is like read, but accepts a missing or empty value.
func (on place) readOptional(pod *Pod, key string, normalize normalizer) (string, *providers.Refusal) {
	if value, _ := on.lookUp(pod, key); value == "" {
		return "", nil
	}
	return on.read(pod, key, normalize)
}

func malformed(on place, key, value string, err error) *providers.Refusal {
	return badAnnotation("the %s %s: %s %v", on, key, quoteValue(key, value), err).
		WithFix("correct or remove that annotation")
}

func noConsent(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonNoConsent, http.StatusNotFound, format, args...)
}

func badAnnotation(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadAnnotation, http.StatusNotFound, format, args...)
}
