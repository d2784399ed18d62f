package policy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Sources is a set of the kinds of annotation that may name an identity.
type Sources uint8

// DefaultSources leaves out aad-pod-identity, since whoever may write a binding
// can take any identity on the VM.
const DefaultSources = IRSA | WorkloadIdentity | Kube2iam | Kiam

// sourceNames lists every cloud's sources, in the order of their bits.
func sourceNames() []string {
	names := map[Sources]string{}
	for _, c := range clouds {
		for _, a := range c.spec().annotations {
			maps.Copy(names, a.sources)
		}
	}
	list := make([]string, len(names))
	for i := range list {
		list[i] = names[1<<i]
	}
	return list
}

// ParseSources reads the values of --annotations, each of which may be a list.
func ParseSources(values []string) (Sources, error) {
	names := strings.Fields(strings.ReplaceAll(strings.ToLower(strings.Join(values, " ")), ",", " "))
	if len(names) == 0 {
		return 0, errors.New(`no annotation source is named; write "none" to read no annotations`)
	}
	var sources Sources
	for _, name := range names {
		if i := slices.Index(sourceNames(), name); i >= 0 {
			sources |= 1 << i
		} else if name != "none" {
			return 0, fmt.Errorf("unknown annotation source %s; %s", quote(name), suggest(name, append(sourceNames(), "none")))
		}
	}
	if sources != 0 && slices.Contains(names, "none") {
		return 0, errors.New(`"none" cannot be listed with other annotation sources`)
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
	for i, name := range sourceNames() {
		if s.Has(1 << i) {
			names = append(names, name)
		}
	}
	return names
}

func (s Sources) String() string { return strings.Join(s.Names(), ",") }
