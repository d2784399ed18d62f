// Package paths holds what the clouds' path tables share: the classes of paths,
// and the one way to clean and compare them.
package paths

import (
	"path"
	"strings"
	"time"
)

// Class says who may read a path, and for how long an answer holds.
type Class int

// These are the classes. The zero value is never served.
const (
	// A Never path could hold the node's own credentials.
	Never Class = iota
	// A Static path is harmless, and fixed for the machine's life.
	Static
	// A Changing path is harmless, and is cached for ChangingTTL.
	Changing
	// An Identity path is answered with the caller's own identity.
	Identity
	// A Sensitive path needs allowPaths, and is audited.
	Sensitive
)

// ChangingTTL is under a second, so that a client that polls each second for a
// spot or maintenance notice never reads the same copy twice.
const ChangingTTL = 900 * time.Millisecond

func (c Class) String() string {
	return [...]string{"never", "static", "changing", "identity", "sensitive"}[c]
}

// Clean resolves a decoded path as the most lenient server would: backslashes
// are slashes, and empty and dot segments vanish. It keeps the case.
func Clean(decoded string) string {
	decoded = strings.ReplaceAll(decoded, `\`, "/")
	if !strings.HasPrefix(decoded, "/") {
		decoded = "/" + decoded
	}
	return path.Clean(decoded)
}

// Within reports whether a clean path is parent or lies under it, in any case.
func Within(clean, parent string) bool {
	n := len(parent)
	return len(clean) >= n && strings.EqualFold(clean[:n], parent) && (len(clean) == n || clean[n] == '/')
}

// HasSegment reports whether any segment of a clean path is name, in any case.
func HasSegment(clean, name string) bool {
	for segment := range strings.SplitSeq(clean, "/") {
		if strings.EqualFold(segment, name) {
			return true
		}
	}
	return false
}

// Next returns the first segment that is not empty, and what follows it.
func Next(path string) (segment, rest string) {
	path = strings.TrimLeft(path, "/")
	if i := strings.IndexByte(path, '/'); i >= 0 {
		return path[:i], path[i:]
	}
	return path, ""
}

// Plain reports whether s has only ASCII letters, digits and the given marks.
func Plain(s, marks string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && !strings.ContainsRune(marks, c)
	})
}

// Visible reports whether s has only visible ASCII characters, and so no space.
func Visible(s string) bool {
	return !strings.ContainsFunc(s, func(c rune) bool { return c <= ' ' || c > '~' })
}

// Shaped reports whether s is like shape, in which 0 stands for any digit.
func Shaped(s, shape string) bool {
	like := len(s) == len(shape)
	for i := 0; like && i < len(s); i++ {
		like = s[i] == shape[i] || shape[i] == '0' && '0' <= s[i] && s[i] <= '9'
	}
	return like
}
