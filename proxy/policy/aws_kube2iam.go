package policy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// These are the annotations of kube2iam and kiam.
const (
	AnnotationRole         = "iam.amazonaws.com/role"
	AnnotationExternalID   = "iam.amazonaws.com/external-id"
	AnnotationSessionName  = "iam.amazonaws.com/session-name"
	AnnotationAllowedRoles = "iam.amazonaws.com/allowed-roles"
	AnnotationPermitted    = "iam.amazonaws.com/permitted"
)

var notInSessionName = regexp.MustCompile(`[^\w+=,.@-]`)

// normalizePodRole drops a leading slash, as kiam does.
func normalizePodRole(text string) (string, error) {
	return normalizeRole(strings.TrimPrefix(text, "/"))
}

func claimPodRole(c *candidate, role string, pod *Pod, env Env) *providers.Refusal {
	refusal := c.setRole(env, providers.AWSIdentity{Via: providers.ViaAssumeRole, Role: role})
	if refusal != nil {
		return refusal
	}
	identity := c.grant.AWS
	if identity.ExternalID, refusal = onPod.readOptional(pod, AnnotationExternalID, normalizeExternalID); refusal != nil {
		return refusal
	}
	if env.Sources.Has(Kiam) {
		if identity.SessionName, refusal = onPod.readOptional(pod, AnnotationSessionName, kiamSessionName); refusal != nil {
			return refusal
		}
	}
	if refusal = checkConsent(pod, identity.Role, env); refusal != nil {
		refusal.Identity = identity.Role
	}
	return refusal
}

// kiamSessionName returns the session name that kiam sends, since trust policies may test it. It
// replaces the characters that STS refuses, and cuts the name to STS's limit.
func kiamSessionName(text string) (string, error) {
	name := notInSessionName.ReplaceAllString("kiam-"+text, "-")
	const maxLength = 64
	return name[:min(len(name), maxLength)], nil
}

// maxRegexpSize bounds the program that a namespace's regexp compiles to. It is large enough for a
// list of role ARNs that fills a whole annotation.
const maxRegexpSize = 20_000

// checkConsent refuses a role unless the pod's namespace allows it. If the namespace has
// both kube2iam's and kiam's annotation, both must allow the role.
func checkConsent(pod *Pod, role string, env Env) (refusal *providers.Refusal) {
	_, hasGlobs := pod.NamespaceAnnotations[AnnotationAllowedRoles]
	_, hasRegexp := pod.NamespaceAnnotations[AnnotationPermitted]
	hasGlobs = hasGlobs && env.Sources.Has(Kube2iam)
	hasRegexp = hasRegexp && env.Sources.Has(Kiam)
	if !hasGlobs && !hasRegexp {
		// A role has no character that is special between single quotes.
		consent := fmt.Sprintf(`%s='["%s"]'`, AnnotationAllowedRoles, role)
		if !env.Sources.Has(Kube2iam) {
			consent = fmt.Sprintf(`%s='%s'`, AnnotationPermitted, regexp.QuoteMeta(role))
		}
		return noConsent("the pod asks for role %s, but namespace %s has not agreed to any role", role, quote(pod.Namespace)).
			WithFix("to allow it, run: kubectl annotate namespace %s %s", pod.Namespace, consent)
	}
	if hasGlobs {
		refusal = checkAllowedRoles(pod, role, env)
	}
	if hasRegexp && refusal == nil {
		refusal = checkPermitted(pod, role)
	}
	return refusal
}

// checkAllowedRoles applies kube2iam's annotation, which is a list of globs. Each glob is completed
// with the base ARN.
func checkAllowedRoles(pod *Pod, role string, env Env) *providers.Refusal {
	value := pod.NamespaceAnnotations[AnnotationAllowedRoles]
	if len(value) > maxAnnotation {
		return malformed(onNamespace, AnnotationAllowedRoles, value, errTooLong)
	}
	var globs []string
	if json.Unmarshal([]byte(value), &globs) != nil {
		return malformed(onNamespace, AnnotationAllowedRoles, value, errors.New(`is not a JSON list of strings such as ["reports", "team-a/*"]`))
	}
	var unresolved *providers.Refusal
	for _, glob := range globs {
		whole, refusal := env.completeRole(glob)
		if refusal == nil && Glob(whole, role) {
			return nil
		}
		unresolved = cmp.Or(refusal, unresolved)
	}
	return cmp.Or(unresolved, noConsent("the pod asks for role %s, but %s of namespace %s allows only %s", role, AnnotationAllowedRoles, quote(pod.Namespace), quotedList(globs)).
		WithFix("correct the pod's annotation %s, or add %q to that list", AnnotationRole, role))
}

// checkPermitted applies kiam's annotation. As in kiam 4, one regexp must match the whole ARN.
// Unlike in kiam, the anchors apply to every alternative.
func checkPermitted(pod *Pod, role string) *providers.Refusal {
	value := pod.NamespaceAnnotations[AnnotationPermitted]
	if err := CheckRegexp(value); err != nil {
		return malformed(onNamespace, AnnotationPermitted, value, err)
	}
	if permitted, err := regexp.MatchString(`^(?:`+value+`)$`, role); err != nil {
		return malformed(onNamespace, AnnotationPermitted, value, errors.New("is not a regular expression"))
	} else if permitted {
		return nil
	}
	return noConsent("the pod asks for role %s, but %s of namespace %s is %s, which does not match that whole ARN", role, AnnotationPermitted, quote(pod.Namespace), quote(value)).
		WithFix("correct the pod's annotation %s, or add |%s to that expression", AnnotationRole, regexp.QuoteMeta(role))
}

// CheckRegexp says why an expression from an annotation must not be compiled. A
// few kilobytes of counted repeats or Unicode classes would otherwise cost the
// whole node seconds and hundreds of megabytes.
func CheckRegexp(expression string) error {
	if len(expression) > maxAnnotation {
		return errTooLong
	}
	if strings.ContainsFunc(expression, func(c rune) bool { return c > '~' }) ||
		strings.Contains(expression, `\p`) || strings.Contains(expression, `\P`) || strings.Contains(expression, `\x{`) {
		return errors.New("names Unicode characters or classes, which no role ARN has")
	}
	tree, err := syntax.Parse(expression, syntax.Perl)
	if invalid, ok := errors.AsType[*syntax.Error](err); ok {
		return fmt.Errorf("is not a regular expression: %s", invalid.Code)
	}
	if err != nil || regexpSize(tree) > maxRegexpSize {
		return fmt.Errorf("expands past the limit of %d steps; use fewer counted repeats", maxRegexpSize)
	}
	return nil
}

func regexpSize(tree *syntax.Regexp) int {
	size := 1
	if tree.Op == syntax.OpLiteral {
		size = len(tree.Rune)
	}
	for _, sub := range tree.Sub {
		size += regexpSize(sub)
	}
	if tree.Op == syntax.OpRepeat {
		size *= max(tree.Min, tree.Max, 1)
	}
	return min(size, maxRegexpSize+1)
}
