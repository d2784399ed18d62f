package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/imds-proxy/imds-proxy/providers"
)

// normalizer checks a value of the policy or an annotation, and returns its normal form. Its error
// finishes a sentence that starts with the quoted value.
type normalizer func(string) (string, error)

var (
	wildcardRun = regexp.MustCompile(`\*+`)

	normalizeNamespaces      = namePattern("namespace", `^[a-z0-9*]([a-z0-9*-]*[a-z0-9*])?$`, 63)
	normalizeServiceAccounts = namePattern("service account", `^[a-z0-9*]([a-z0-9*.-]*[a-z0-9*])?$`, 253)
	// The names of included files have the syntax of a ConfigMap's keys, which excludes "."
	// and names that start with "..".
	normalizeFileName = matching(`^\.?[\w-][\w.-]*$`, 253, "is not the name of a file beside this one, or of a ConfigMap's key: use letters, digits and _.- and no folder")
)

// matching accepts a text that fits the expression and has at most longest bytes.
func matching(expression string, longest int, problem string) normalizer {
	syntax := regexp.MustCompile(expression)
	return func(text string) (string, error) {
		if len(text) > longest || !syntax.MatchString(text) {
			return "", errors.New(problem)
		}
		return text, nil
	}
}

var pathGroups = []string{
	string(providers.GroupUserData), string(providers.GroupPublicKeys), string(providers.GroupTags),
	string(providers.GroupSignedIdentity), string(providers.GroupApproveEvents), string(providers.GroupUnlisted),
}

func isInvisible(c rune) bool { return c == ' ' || !unicode.IsPrint(c) }

func normalizeBool(text string) (string, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return "true", nil
	case "false", "no", "off":
		return "false", nil
	}
	return "", errors.New("is neither true nor false")
}

func normalizeVersion(text string) (string, error) {
	if text != "1" && text != "1.0" {
		return "", errors.New("is not a version that this release reads; it reads version 1")
	}
	return "1", nil
}

func normalizeRuleName(text string) (string, error) {
	if len(text) > 128 || strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) }) {
		return "", errors.New("is not one line of at most 128 bytes with no invisible character")
	}
	return text, nil
}

func oneOf[T ~string](valid ...T) normalizer {
	words := make([]string, len(valid))
	for i, word := range valid {
		words[i] = string(word)
	}
	return func(text string) (string, error) {
		if word := strings.ToLower(text); slices.Contains(words, word) {
			return word, nil
		}
		return "", errors.New("is not known here; " + suggest(text, words))
	}
}

func namePattern(kind, expression string, longest int) normalizer {
	check := matching(expression, longest, fmt.Sprintf("can match no %s: a name has at most %d lower-case letters, digits and hyphens, "+
		"and * is the only wildcard; for several names write a list, as in [a, b]", kind, longest))
	return func(text string) (string, error) {
		name, err := check(text)
		return wildcardRun.ReplaceAllString(name, "*"), err
	}
}

func normalizeCIDR(text string) (string, error) {
	prefix, err := netip.ParsePrefix(text)
	if addr, addrErr := netip.ParseAddr(text); addrErr == nil && addr.Zone() == "" {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	if err != nil {
		return "", errors.New("is not an address or a range such as 192.0.2.0/28")
	}
	if prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	if prefix != prefix.Masked() {
		// Guessing the range would give one host's identity to its neighbours.
		return "", fmt.Errorf("could mean one address or its network; write %s or %s", prefix.Addr(), prefix.Masked())
	}
	return prefix.String(), nil
}

func normalizeSelector(text string) (string, error) {
	if strings.Count(text, ",") > maxSelectorTerms {
		return "", fmt.Errorf("passes the limit of %d terms", maxSelectorTerms)
	}
	requirements, err := labels.ParseToRequirements(text)
	if err != nil || len(requirements) == 0 {
		return "", errors.New(`is not a label selector such as "tier=backend,env in (test,prod),!canary"`)
	}
	terms := make([]string, len(requirements))
	for i, requirement := range requirements {
		values := requirement.Values().List()
		switch op := requirement.Operator(); {
		case len(values) == 1 && (op == selection.DoubleEquals || op == selection.In):
			terms[i] = requirement.Key() + "=" + values[0]
		case len(values) == 1 && op == selection.NotIn:
			terms[i] = requirement.Key() + "!=" + values[0]
		default:
			terms[i] = requirement.String()
		}
	}
	slices.Sort(terms)
	return strings.Join(slices.Compact(terms), ","), nil
}

func normalizeAllowedPath(text string) (string, error) {
	if strings.HasPrefix(text, "/") {
		return normalizePath(text)
	}
	if group := strings.ToLower(text); slices.Contains(pathGroups, group) {
		return group, nil
	}
	return "", errors.New("is neither a path that starts with / nor a group; " + suggest(text, pathGroups))
}

func normalizeRelayPath(text string) (string, error) {
	if !strings.HasPrefix(text, "/") || strings.ContainsAny(text, "%;") {
		return "", errors.New("is not a path such as /hetzner/v1/metadata/instance-id, which starts with / and has no % or ;")
	}
	return normalizePath(text)
}

func normalizePath(text string) (string, error) {
	unclean := path.Clean(text) != strings.TrimSuffix(text, "/")
	if len(text) > 2048 || unclean || strings.ContainsFunc(text, isInvisible) || strings.ContainsAny(text, `*?#\`) {
		return "", errors.New("is not one exact path: it may have no wildcard, query, dot segment or doubled slash")
	}
	return text, nil
}

func asTyped(text string) (string, error) { return text, nil }
