package upstream

import (
	"strings"
	"testing"
)

func TestAPageBecomesOneShortLineWithoutSecrets(t *testing.T) {
	for page, want := range map[string]string{
		"":                       "",
		"no healthy\r\nupstream": "no healthy upstream",
		"<html>\n <head>\n  <title>403 - Forbidden</title>\n </head>\n <body>\n  <h1>403 - Forbidden</h1>\n </body>\n</html>\n": "403 - Forbidden",
		"<SCRIPT>if (a<b) go()</SCRIPT><!-- a > b --><p>R&amp;D&nbsp;only<br":                                                   "R&D only",
		"<p>a&#27;[2J\x00b\u202e":                       "a [2J b ",
		"<pre>secret=a%26b.c</pre> a&amp;b.c":           "secret=[redacted] [redacted]",
		"<pre>Token: " + strings.Repeat("aB3/", 10):     "Token: [redacted]",
		` {"access_token":"short`:                       "",
		"<p>" + strings.Repeat("word ", 1<<18) + "</p>": strings.Repeat("word ", maxExcerpt/5) + "...",
	} {
		if got := pageText([]byte(page), "a&b.c", ""); got != want {
			t.Errorf("%.80q gives %q, want %q", page, got, want)
		}
	}
}
