package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// maxAnnotation is the longest value that is read. The watch cuts longer ones.
const maxAnnotation = 16 << 10

var errTooLong = errors.New("is longer than the limit of 16 KiB")

// annotation is an annotation or label that names an identity.
type annotation struct {
	// sources turn it on, by their names in --annotations. Each has a bit of its own.
	sources map[Sources]string
	on      place
	key     string
	// skip is the pod annotation that keeps the cloud's webhook from some containers.
	skip string
	// homeOnly is set if only the node's metadata service can serve the identity.
	homeOnly bool
	read     func(*candidate, *Pod, Env) *providers.Refusal
}

// place is where an annotation is, in the words of messages.
type place string

const (
	onServiceAccount place = "service account annotation"
	onPod            place = "pod annotation"
	inLabels         place = "pod label"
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

// ignored says why the annotation does not count, or is empty if it does.
func (a *annotation) ignored(env Env) string {
	if a.homeOnly && env.Federated {
		return fmt.Sprintf("the node is not in %s", env.Cloud)
	}
	var names []string
	for _, source := range slices.Sorted(maps.Keys(a.sources)) {
		if env.Sources.Has(source) {
			return ""
		}
		names = append(names, a.sources[source])
	}
	return "--annotations lacks " + strings.Join(names, " and ")
}

// candidate returns nil if the pod lacks the annotation, or it does not count.
func (a *annotation) candidate(pod *Pod, env Env) *candidate {
	value, found := a.on.lookUp(pod, a.key)
	if !found || a.ignored(env) != "" {
		return nil
	}
	c := &candidate{source: string(a.on) + " " + a.key}
	switch skipped := pod.Annotations[a.skip]; {
	case len(skipped) > maxAnnotation || strings.TrimSpace(skipped) != "":
		c.withheld = true
		c.refusal = noIdentity("the pod has %s, and its containers share one address, so none of them gets the identity of %s", a.skip, a.key).
			WithFix("remove %s from the pod, or give the whole pod an identity with a rule in the policy", a.skip)
	case value == "" && a.on == onServiceAccount:
		c.withheld, c.refusal = true, malformed("service account", a.key, "", errors.New("is empty"))
	default:
		c.refusal = a.read(c, pod, env)
	}
	return c
}

// annotated returns what the pod's annotations name, or nil if nothing.
func (spec *cloudSpec) annotated(pod *Pod, env Env) *candidate {
	var withheld *candidate
	for _, a := range spec.annotations {
		c := a.candidate(pod, env)
		if c != nil && !c.withheld {
			return c
		}
		// Where the webhook would give nothing, the pod's own annotation is what its
		// containers have always used. A fallback is not.
		withheld = cmp.Or(withheld, c)
	}
	return withheld
}

// overridden describes the pod's annotations that ask for more than the rule gives.
func (spec *cloudSpec) overridden(by *candidate, pod *Pod, env Env) []string {
	given := func(id Identity) bool {
		return slices.ContainsFunc(by.identities, func(own Identity) bool { return own.Name == id.Name })
	}
	var notes []string
	for _, a := range spec.annotations {
		if c := a.candidate(pod, env); c != nil && !c.withheld && (len(c.identities) == 0 || !every(c.identities, given)) {
			value, _ := a.on.lookUp(pod, a.key)
			notes = append(notes, fmt.Sprintf("the %s %s asks for %s, but %s overrides it; remove it, or give that rule fallback: true", a.on, a.key, quote(value), by.source))
		}
	}
	return notes
}

func readAnnotation(owner string, annotations map[string]string, key string, normalize normalizer) (string, *providers.Refusal) {
	value := annotations[key]
	if len(value) > maxAnnotation {
		return "", malformed(owner, key, value, errTooLong)
	}
	normal, err := normalize(strings.TrimSpace(value))
	if err != nil {
		return "", malformed(owner, key, value, err)
	}
	return normal, nil
}

func malformed(owner, key, value string, err error) *providers.Refusal {
	return providers.Refuse(providers.ReasonBadAnnotation, http.StatusNotFound, "the %s's annotation %s: %s %v", owner, key, quoteValue(key, value), err).
		WithFix("correct or remove that annotation")
}

func noConsent(format string, args ...any) *providers.Refusal {
	return providers.Refuse(providers.ReasonNoConsent, http.StatusNotFound, format, args...)
}
