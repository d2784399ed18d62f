package providers_test

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/aws"
	"github.com/imds-proxy/imds-proxy/providers/azure"
	"github.com/imds-proxy/imds-proxy/providers/gcp"
)

// The probes are stand-ins: nothing here opens a connection.
func TestTheCloudIsReadFromDMIAndElseAskedOfTheUpstream(t *testing.T) {
	ec2 := fstest.MapFS{"sys_vendor": {Data: []byte("Amazon EC2\n")}}
	for name, tc := range map[string]struct {
		dmi      fstest.MapFS
		upstream string
		answers  providers.CloudName
		silence  error
		want     string
	}{
		"Nitro":                         {dmi: ec2, want: "aws"},
		"Xen":                           {dmi: fstest.MapFS{"bios_version": {Data: []byte("4.11.amazon\n")}}, want: "aws"},
		"Azure":                         {dmi: fstest.MapFS{"chassis_asset_tag": {Data: []byte("7783-7084-3265-9085-8269-3286-77\n")}}, want: "azure"},
		"no DMI":                        {answers: providers.Azure, want: "azure"},
		"an emulator on an EC2 host":    {dmi: ec2, upstream: "127.0.0.1:8080", answers: providers.Azure, want: "azure"},
		"Hyper-V outside Azure":         {dmi: fstest.MapFS{"sys_vendor": {Data: []byte("Microsoft Corporation\n")}}, want: "neither AWS nor Azure"},
		"an upstream that is not there": {silence: errors.New("no route"), want: "no route; check --upstream"},
	} {
		t.Run(name, func(t *testing.T) {
			providers.SetFirmware(t, tc.dmi)
			candidates := providers.Clouds{aws.Cloud(), azure.Cloud()}
			for i, cloud := range candidates {
				candidates[i].Probe = func(context.Context, *url.URL) (bool, error) { return tc.answers == cloud.Name, tc.silence }
			}
			upstream := &url.URL{Scheme: "http", Host: "169.254.169.254"}
			if tc.upstream != "" {
				upstream.Host = tc.upstream
			}
			found, err := candidates.Detect(t.Context(), upstream)
			if string(found.Name) != tc.want && (err == nil || !strings.Contains(err.Error(), tc.want)) {
				t.Errorf("got %q, %v; want %q", found.Name, err, tc.want)
			}
		})
	}
}

func TestAComputeEngineMachineIsRefused(t *testing.T) {
	clouds := providers.Clouds{aws.Cloud(), gcp.Cloud()}
	providers.SetFirmware(t, fstest.MapFS{"product_name": {Data: []byte("Google Compute Engine\n")}})
	for _, upstream := range []*url.URL{nil, {Scheme: "http", Host: "169.254.169.254"}} {
		if err := clouds.CheckMachine(upstream); err == nil || !strings.Contains(err.Error(), "Google Compute Engine") {
			t.Errorf("with the upstream %v: %v", upstream, err)
		}
	}
	providers.SetFirmware(t, fstest.MapFS{"sys_vendor": {Data: []byte("Google\n")}, "product_name": {Data: []byte("Eve\n")}})
	if err := clouds.CheckMachine(nil); err != nil {
		t.Errorf("a Chromebook: %v", err)
	}
}
