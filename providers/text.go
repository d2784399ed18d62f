package providers

import (
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
)

const maxClipped = 128

var plainWord = regexp.MustCompile(`^[\w/][\w/.:@-]*$`)

// DescribeRule names, for a refusal's fix, the policy rule to edit.
func (a *Access) DescribeRule() string {
	if a.Grant.Rule == "" {
		return "a policy rule that matches " + a.Caller.String()
	}
	return fmt.Sprintf("the policy rule %q", a.Grant.Rule)
}

// Clip shortens text from a pod for a message.
func Clip(text string) string {
	if len(text) > maxClipped {
		return text[:maxClipped] + "..."
	}
	return text
}

// ShellQuote makes text one word of a shell command.
func ShellQuote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// ShellURL returns a path's URL, quoted for a shell, at the address that the request
// was sent to, such as a sidecar's. The Host header is text from the pod, so it is
// used only if it is an IP address or localhost.
func ShellURL(r *http.Request, path string) string {
	host := "169.254.169.254"
	for _, spelling := range []string{r.Host, r.Host + ":80"} {
		if at, err := netip.ParseAddrPort(strings.Replace(spelling, "localhost", "127.0.0.1", 1)); err == nil && at.Addr().Zone() == "" {
			host = strings.TrimSuffix(at.String(), ":80")
		}
	}
	return ShellQuote("http://" + host + path)
}
