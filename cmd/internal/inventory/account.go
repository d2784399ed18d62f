package inventory

import (
	"fmt"
	"regexp"
	"strings"
)

// UnknownBase stands for the base ARN of the nodes' account, which no object of
// the cluster records. It is for reports, never for settings.
const UnknownBase = "arn:aws:iam::ACCOUNT:role/"

var baseARN = regexp.MustCompile(`^arn:aws[a-z-]*:iam::\d{12}:role/([\w+=,.@-]+/)*$`)

// BaseARN checks a base ARN, which may be empty, and ends it with a slash.
func BaseARN(base string) (string, error) {
	if base == "" {
		return "", nil
	}
	if base = strings.TrimSuffix(base, "/") + "/"; !baseARN.MatchString(base) {
		return "", fmt.Errorf("%q is not a base ARN such as arn:aws:iam::111122223333:role/", base)
	}
	return base, nil
}
