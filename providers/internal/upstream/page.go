package upstream

import (
	"html"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const (
	// maxPage bounds the work that one error page causes.
	maxPage = 64 << 10
	// maxExcerpt is well over the longest message that STS is known to send.
	maxExcerpt = 600
)

var (
	markup = regexp.MustCompile(`(?is)<style.*?</style\s*>|<script.*?</script\s*>|<!--.*?-->|<[^>]*>?`)
	// opaque matches a word that is long enough to be a key or a token.
	opaque = regexp.MustCompile(`[\w+/=%~-]{32,}`)
)

// pageText returns an Excerpt of an error page in HTML or plain text, such as a
// firewall's. A page may quote the request, so the secrets that were sent are left
// out, as is anything that looks like a secret. JSON and the XML of STS could
// hold credentials, so they give no text.
func pageText(body []byte, secrets ...string) string {
	page := strings.TrimSpace(string(body[:min(len(body), maxPage)]))
	if strings.HasPrefix(page, "{") || strings.HasPrefix(page, "[") || strings.Contains(page, "<Credentials>") {
		return ""
	}
	var runs []string
	for _, run := range markup.Split(page, -1) {
		if words := strings.Fields(redact(html.UnescapeString(run), secrets...)); len(words) > 0 {
			runs = append(runs, strings.Join(words, " "))
		}
	}
	// The heading often repeats the title.
	return Excerpt(opaque.ReplaceAllString(strings.Join(slices.Compact(runs), " "), redacted))
}

const redacted = "[redacted]"

// redact takes secrets out of a server's text, URL-encoded or not.
func redact(text string, secrets ...string) string {
	for _, secret := range secrets {
		if secret != "" {
			text = strings.NewReplacer(secret, redacted, url.QueryEscape(secret), redacted).Replace(text)
		}
	}
	return text
}

// Excerpt makes one short printable line of a server's text, without the secrets that were sent.
func Excerpt(text string, secrets ...string) string {
	text, _, _ = strings.Cut(strings.TrimSpace(redact(text, secrets...)), "\n")
	if len(text) > maxExcerpt {
		text = text[:maxExcerpt] + "..."
	}
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}
