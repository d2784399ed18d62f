package relay

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

const (
	maxPath = 512
	// pathMarks are the characters that a path may have besides letters and digits. They mean nothing
	// to a URL parser, however often it decodes.
	pathMarks = "/-_.:@"
)

// Other clouds imitate these paths under prefixes of their own, so a name counts in any segment.
// Names are in lower case, with a hyphen in place of an underscore.
var (
	// secretWords count anywhere in a segment: security-credentials of AWS and its
	// imitators, identity-credentials, api/token, and Huawei's securitykey.
	secretWords = []string{"credential", "token", "securitykey"}
	// secretNames count as a whole segment, with any extension.
	secretNames = []string{
		"iam",                                                       // AWS
		"identity",                                                  // Azure, Oracle
		"service-accounts", "gce-workload-certificates", "kube-env", // Google
		"password", // OpenStack
	}
	// bootWords name the data that a machine is given to set itself up, which often includes the
	// kubelet's bootstrap token. They count anywhere in a segment.
	bootWords = []string{"user-data", "userdata", "vendor-data", "vendordata", "bootstrap"}
)

// rebuild returns a decoded path in the one spelling that goes upstream. It reports
// false if a server could still read it as another path.
func rebuild(decoded string) (path string, ok bool) {
	path = paths.Clean(decoded)
	// Some servers drop a segment's last dots.
	ok = len(path) <= maxPath && paths.Plain(path, pathMarks) && !strings.Contains(path+"/", "./")
	if path != "/" && strings.HasSuffix(decoded, "/") {
		path += "/"
	}
	return path, ok
}

// holdsCredentials reports whether a rebuilt path could lead to the node's own credentials.
func holdsCredentials(path string) bool {
	segments := strings.Split(strings.Trim(fold(path), "/"), "/")
	// Oracle answers for a directory with its whole contents, and these directories hold identity/.
	if segments[0] == "opc" && len(segments) <= 2 {
		return true
	}
	return mentions(path, secretWords) ||
		slices.ContainsFunc(segments, func(segment string) bool {
			return slices.Contains(secretNames, segment[:strings.IndexAny(segment+".", ".:@")])
		})
}

// opens reports whether a rebuilt path is under one of the prefixes. Case counts,
// since to most servers a path in another case is another path. A prefix opens
// a path with one of bootWords only if the prefix itself has that word.
func opens(prefixes []string, path string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool {
		below, under := strings.CutPrefix(path+"/", strings.TrimSuffix(paths.Clean(prefix), "/")+"/")
		return prefix != "" && under && !mentions(below, bootWords)
	})
}

func mentions(path string, words []string) bool {
	path = fold(path)
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(path, word) })
}

// fold spells a path as the lists above do.
func fold(path string) string { return strings.ReplaceAll(strings.ToLower(path), "_", "-") }

// probed reports whether SDKs and agents ask for a path on any machine, to find
// out if it is on AWS, Azure or Google.
func probed(path string) bool {
	first, rest := paths.Next(strings.ToLower(path))
	second, _ := paths.Next(rest)
	switch first {
	case "", "latest", "1.0", "computemetadata", "0.1":
		return true
	case "metadata":
		return !strings.HasPrefix(second, "v1") // /metadata/v1 is DigitalOcean's
	}
	return paths.Shaped(first, "0000-00-00")
}
