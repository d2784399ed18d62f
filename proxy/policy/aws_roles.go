package policy

import (
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

func (env Env) completeRole(role string) (string, *providers.Refusal) {
	switch {
	case IsARN(role):
		return role, nil
	case env.BaseRoleARN == "" && env.Federated:
		return "", noIdentity("the node is not in AWS, so nothing tells the account of the role %s", quote(role)).
			WithFix("give its whole ARN, or set --aws-base-role-arn")
	case env.BaseRoleARN == "":
		return "", notReady("the node's account, which completes a bare role name, is not known yet")
	}
	return env.BaseRoleARN + role, nil
}

// resolveRole completes before it fills, or a namespace named arn could make an ARN of a name.
func resolveRole(template string, pod *Pod, env Env) (string, *providers.Refusal) {
	whole, refusal := env.completeRole(template)
	role := fillFor(whole, pod)
	// The file was checked without the base ARN, whose path a namespace's name may spell.
	if at := strings.Index(whole, varNamespace); at >= 0 && at < len(env.BaseRoleARN) && shapesOverlap(shape(role), shape(env.BaseRoleARN+"*")) {
		return "", noConsent("in this namespace %s reaches under the base ARN %s, where the roles are not its own", quote(template), env.BaseRoleARN).
			WithFix("start that template with the base ARN, or use a namespace of another name")
	}
	return role, refusal
}

// baseARNs lists the base ARNs with which a bare name could reach an ARN or its pattern.
func baseARNs(role string) (bases []string) {
	for i := 0; IsARN(role) && i < len(role); i++ {
		switch role[i] {
		case '/':
			bases = append(bases, role[:i+1])
		case '*':
			return append(bases, role[:i+1]+"/")
		}
	}
	return bases
}

const (
	iamName = `[\w+=,.@-]+`
	// iamPath leaves out the characters that IAM allows in a path but that would
	// not stay text in a printed command or a glob.
	iamPath   = `([\w+=,.@:~%^#-]+/)*`
	iamPrefix = `^arn:aws(-[a-z]+)*:iam::`
)

var (
	roleARNSyntax     = regexp.MustCompile(iamPrefix + `\d{12}:role/`)
	rolePathSyntax    = regexp.MustCompile(`^` + iamPath + iamName + `$`)
	policyARNSyntax   = regexp.MustCompile(iamPrefix + `(\d{12}|aws):policy/` + iamPath + iamName + `$`)
	rolePatternSyntax = regexp.MustCompile(`^[\w+=,.@:~%^#*/-]+$`)
	externalIDSyntax  = regexp.MustCompile(`^[\w+=,.@:/-]+$`)
)

// IsARN reports whether a role is given whole, and not as a name to complete.
func IsARN(role string) bool {
	return len(role) >= 4 && strings.EqualFold(role[:4], "arn:")
}

func normalizeRole(text string) (string, error) {
	name := text
	if IsARN(text) {
		text = "arn:" + text[4:]
		prefix := roleARNSyntax.FindString(text)
		if prefix == "" || prefix == text {
			return "", errors.New("is not a whole role ARN, which looks like arn:aws:iam::111122223333:role/NAME")
		}
		name = text[len(prefix):]
	}
	// A dot segment could pass a namespace's pattern for one path and name another.
	dotted := slices.ContainsFunc(strings.Split(name, "/"), func(s string) bool { return s == "." || s == ".." })
	cutARN := name == text && strings.Contains(name, ":role/")
	if cutARN || len(name) > 512+64 || len(path.Base(name)) > 64 || dotted || !rolePathSyntax.MatchString(name) {
		return "", errors.New("is not a role: give an ARN, or a name of at most 64 letters, digits and _+=,.@- with an optional path/ before it")
	}
	return text, nil
}

func normalizeRolePattern(text string) (string, error) {
	start, _, wild := strings.Cut(text, "*")
	switch {
	case !wild:
		return normalizeRole(text)
	case len(text) > 700 || !rolePatternSyntax.MatchString(text) || IsARN(text) && strings.Contains(start, "/") && !roleARNSyntax.MatchString(start):
		return "", errors.New(`is not a role's name or ARN with * for any run of characters, such as "payments.*"`)
	}
	return text, nil
}

// placeholderBaseARN completes bare names where the node's account is not known and does not matter.
const placeholderBaseARN = "arn:aws:iam::000000000000:role/"

func normalizeBaseARN(text string) (string, error) {
	base := strings.TrimSuffix(text, "/") + "/"
	if _, err := normalizeRole(base + "name"); err != nil || !IsARN(base) {
		return "", errors.New("is not a base ARN such as arn:aws:iam::111122223333:role/")
	}
	return base, nil
}

func normalizePolicyARN(text string) (string, error) {
	if len(text) > 2048 || !policyARNSyntax.MatchString(text) {
		return "", errors.New("is not a whole policy ARN, which looks like arn:aws:iam::111122223333:policy/NAME")
	}
	return text, nil
}

func normalizeExternalID(text string) (string, error) {
	if len(text) < 2 || len(text) > 1224 || !externalIDSyntax.MatchString(text) {
		return "", errors.New("is not an external id: STS takes 2 to 1224 letters, digits and _+=,.@:/-")
	}
	return text, nil
}
