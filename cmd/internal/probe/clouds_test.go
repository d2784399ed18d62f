package probe

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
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
		got := c.checkNames(t.Context(), []providers.CloudName{providers.Azure, providers.GCP})
		if len(got) != 1 || got[0].Result != want || (len(got[0].Fix) == 0) != (want == report.OK) {
			t.Errorf("%q: got %+v, want %s", addrs, got, want)
		}
	}
}
