package probe

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func TestGooglesNameMustLeadToTheMetadataAddress(t *testing.T) {
	for addrs, want := range map[string]report.Result{
		"169.254.169.254": report.OK, "": report.Warning, "192.0.2.1": report.Failure, "169.254.169.254 2001:db8::1": report.Failure,
	} {
		c := &client{timeout: time.Minute, lookup: func(_ context.Context, name string) ([]string, error) {
			if addrs == "" || name != "metadata.google.internal" {
				return nil, &net.DNSError{Name: name, Err: "no such host"}
			}
			return strings.Fields(addrs), nil
		}}
		got := c.checkGoogleName(t.Context())
		if got.Result != want || (len(got.Fix) == 0) != (want == report.OK) {
			t.Errorf("%q: got %+v, want %s", addrs, got, want)
		}
	}
}

// Without the list of clouds, the probe would pass without trying the pod's credentials.
func TestAnAnswerInAnotherFormatFails(t *testing.T) {
	for body, want := range map[string]report.Result{
		`{"pod": "a", "clouds": [{"cloud": "aws"}]}`: report.OK, `{"pod": "a", "role": "r"}`: report.Failure,
	} {
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(report.VersionHeader, "v1")
			_, _ = io.WriteString(w, body)
		}))
		defer proxy.Close()
		dialProxy := func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("tcp", proxy.Listener.Addr().String())
		}
		c := &client{timeout: time.Minute, transport: &http.Transport{DialContext: dialProxy}}
		if _, got, _ := c.checkMetadata(t.Context(), ""); got.Result != want {
			t.Errorf("%s: got %+v, want %s", body, got, want)
		}
	}
}
