package aws

import (
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/paths"
)

// latestPrefix starts every upstream path except the list of versions. Every older
// version is a subset of the latest, so it needs no call or cache entry of its own.
const latestPrefix = "/latest/"

// maxUnlistedPath bounds the length of a cache key that a pod chooses.
const maxUnlistedPath = 512

// target is a request's path, classified. The zero value is never served.
type target struct {
	class paths.Class
	group providers.PathGroup
	// name is the path's name in the table; it is empty for an unlisted path.
	name string
	// upstream is the path to ask for. It is rebuilt from the table and from checked
	// segments, so the metadata service cannot read it differently from the proxy.
	upstream string
	listing  bool
	// role is the rest of the path after a credentials directory.
	role string
	// problem says why a path has no class.
	problem pathProblem
}

type pathProblem int

const (
	// pathNoVersion is a path that does not start as EC2's paths do.
	pathNoVersion pathProblem = iota + 1
	// pathMalformed has a segment that another parser could read differently.
	pathMalformed
)

// resolve classifies a decoded path. It ignores case, and doubled, missing or extra
// slashes. It allocates nothing for a listed path without variable segments.
func resolve(path string) target {
	version, rest := paths.Next(path)
	switch {
	case version == "":
		return target{class: paths.Static, upstream: "/"}
	case !strings.EqualFold(version, "latest") && version != "1.0" && !paths.Shaped(version, "0000-00-00"):
		return target{problem: pathNoVersion}
	}

	at, upstream := tree, latestPrefix
	for {
		segment, after := paths.Next(rest)
		if segment == "" {
			return target{class: at.class, group: at.group, name: at.name, upstream: upstream, listing: at.listing()}
		}
		if at.name == credentialsDir || at.name == extendedDir {
			role := at.children[rolePlaceholder]
			return target{class: role.class, name: role.name, role: strings.Trim(rest, "/")}
		}
		child, spelling := at.child(segment)
		if child == nil {
			return at.unlisted(upstream, rest)
		}
		switch {
		case child.upstream != "":
			upstream = child.upstream
		case child.listing():
			upstream += spelling + "/"
		default:
			upstream += spelling
		}
		at, rest = child, after
	}
}

// child finds the entry for a segment, and the segment's spelling upstream.
func (e *entry) child(segment string) (*entry, string) {
	if child := e.children[segment]; child != nil && child.upstream != "" {
		return child, segment // the usual request needs no change of case
	}
	if !plainSegment(segment) {
		return nil, ""
	}
	lower := strings.ToLower(segment)
	// A placeholder's key is in capitals, so only a literal can match here.
	if child := e.children[lower]; child != nil {
		return child, lower
	}
	for key, child := range e.children {
		if matches := placeholders[key]; matches != nil && matches(lower) {
			if child.group == providers.GroupTags {
				return child, segment // tag keys keep their case
			}
			return child, lower
		}
	}
	return nil, ""
}

// unlisted classifies a path below e that is not in the table. The path is never more
// open than its parent, so the group "unlisted" cannot open another group's paths.
func (e *entry) unlisted(upstream, rest string) target {
	t := target{class: paths.Sensitive, group: providers.GroupUnlisted}
	switch {
	case e.class == paths.Never || e.class == paths.Identity:
		return target{}
	case e.class == paths.Sensitive:
		t.group = e.group
	case strings.HasPrefix(e.name, "dynamic/instance-identity/"):
		t.group = providers.GroupSignedIdentity
	}
	if len(rest) > maxUnlistedPath {
		return target{problem: pathMalformed}
	}
	t.upstream = strings.TrimSuffix(upstream, "/")
	for segment, after := paths.Next(rest); segment != ""; segment, after = paths.Next(after) {
		// Some servers drop a segment's last dots, and would read "iam." as "iam".
		if !plainSegment(segment) || strings.HasSuffix(segment, ".") {
			return target{problem: pathMalformed}
		}
		t.upstream += "/" + segment
	}
	if strings.HasSuffix(rest, "/") {
		t.upstream += "/"
	}
	return t
}

// plainSegment reports whether s has only the characters of EC2's tag keys, which
// mean nothing to a URL parser, and is not made of dots alone.
func plainSegment(s string) bool {
	return paths.Plain(s, nameMarks+":") && strings.Trim(s, ".") != ""
}

// readable reports whether a grant opens a path. A sensitive listing is open
// when a path below it is, because the listing is filtered down to that path.
func readable(t target, grant *providers.Grant) bool {
	switch t.class {
	case paths.Static, paths.Changing:
		return true
	case paths.Identity:
		return grant.AWS != nil
	case paths.Sensitive:
		if grant.Allows(t.group) {
			return true
		}
		for _, path := range grant.AllowPaths {
			allowed := resolve(path)
			if allowed.class != paths.Sensitive {
				continue
			}
			if strings.TrimSuffix(allowed.upstream, "/") == strings.TrimSuffix(t.upstream, "/") ||
				t.listing && strings.HasPrefix(allowed.upstream, t.upstream) {
				return true
			}
		}
	}
	return false
}

// filterListing removes the entries that the grant does not open from a listing. Whether iam/ is
// listed depends on the caller's role, not on the node's.
func filterListing(dir target, listing []byte, grant *providers.Grant) []byte {
	var names []string
	for name := range strings.Lines(string(listing)) {
		name = strings.TrimRight(name, "\r\n")
		child := name
		if dir.name == "meta-data/public-keys/" {
			child, _, _ = strings.Cut(name, "=") // "0=key-name" stands for 0/
		}
		if t := resolve(dir.upstream + child); child != "" && readable(t, grant) {
			names = append(names, name)
		}
	}
	if dir.name == "meta-data/" && grant.AWS != nil && !slices.Contains(names, "iam/") {
		at, _ := slices.BinarySearch(names, "iam/")
		names = slices.Insert(names, at, "iam/")
	}
	return []byte(strings.Join(names, "\n"))
}
