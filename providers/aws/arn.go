package aws

import (
	"regexp"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

var (
	// roleARNSyntax also matches a base ARN, which ends where the role's name would start.
	roleARNSyntax    = regexp.MustCompile(`^arn:(aws[\w-]*):iam::(\d{12}):role/([!-~]*/)?([\w+=,.@-]{0,64})$`)
	clusterARNSyntax = regexp.MustCompile(`^arn:aws[a-z-]*:eks:[a-z0-9-]+:\d{12}:cluster/[0-9A-Za-z][\w-]{0,99}$`)
	// regionSyntax allows only a label of a host name, because the region becomes part of STS's
	// address.
	regionSyntax = regexp.MustCompile(`^[a-z0-9]+(-[a-z0-9]+)+$`)
)

// roleARN is arn:PARTITION:iam::ACCOUNT:role/[PATH/]NAME, taken apart.
type roleARN struct {
	partition, account string
	// path is empty or ends in a slash.
	path, name string
}

// parseRoleARN returns the zero value for a malformed ARN.
func parseRoleARN(arn string) roleARN {
	if parts := roleARNSyntax.FindStringSubmatch(arn); parts != nil {
		return roleARN{partition: parts[1], account: parts[2], path: parts[3], name: parts[4]}
	}
	return roleARN{}
}

// nameMarks are the characters that IAM allows in a name, besides letters and digits.
const nameMarks = "_+=,.@-"

func plainName(s string) bool { return paths.Plain(s, nameMarks) }

// roleName is the last part of a role's ARN, which is all that IMDS lists.
func roleName(arn string) string {
	return arn[strings.LastIndexByte(arn, '/')+1:]
}

// namesRole reports whether asked is the role's name, its path and name, or its ARN.
func namesRole(asked, arn string) bool {
	before, ok := strings.CutSuffix(arn, asked)
	return ok && (before == "" || strings.HasSuffix(before, "/"))
}

func iamARN(partition, account, resource string) string {
	return "arn:" + partition + ":iam::" + account + ":" + resource
}

// partitionOf derives the partition from a region, for when the metadata service does not name it.
func partitionOf(region string) string {
	for prefix, partition := range map[string]string{"cn-": "aws-cn", "us-gov-": "aws-us-gov", "eusc-": "aws-eusc"} {
		if strings.HasPrefix(region, prefix) {
			return partition
		}
	}
	return "aws"
}

// completeRole makes an ARN of a bare name.
func completeRole(role, base string) string {
	if strings.HasPrefix(role, "arn:") {
		return role
	}
	return base + strings.TrimPrefix(role, "/")
}
