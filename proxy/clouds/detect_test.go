package clouds

import (
	"context"
	"errors"
	"net/url"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/imds-proxy/imds-proxy/providers"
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
			var candidates []providers.Cloud
			for _, name := range []providers.CloudName{providers.AWS, providers.Azure} {
				candidates = append(candidates, providers.Cloud{Name: name, Probe: func(context.Context, *url.URL) (bool, error) {
					return tc.answers == name, tc.silence
				}})
			}
			upstream := &url.URL{Scheme: "http", Host: "169.254.169.254"}
			if tc.upstream != "" {
				upstream.Host = tc.upstream
			}
			found, err := detect(t.Context(), candidates, upstream, tc.dmi)
			if string(found.Name) != tc.want && (err == nil || !strings.Contains(err.Error(), tc.want)) {
				t.Errorf("got %q, %v; want %q", found.Name, err, tc.want)
			}
		})
	}
}

func TestAutoNeverGuessesThatThereIsNoCloud(t *testing.T) {
	built := []providers.Cloud{{Name: providers.AWS}, {Name: providers.None}, {Name: "another program's"}}
	if auto, none := Homes(built, Auto), Homes(built, None); len(auto) != 2 || auto[1].Name == providers.None || len(none) != 1 || none[0].Name != providers.None {
		t.Errorf("auto gives %v, and none %v", auto, none)
	}
}

func TestAComputeEngineMachineIsRefused(t *testing.T) {
	gce := fstest.MapFS{"product_name": {Data: []byte("Google Compute Engine\n")}}
	for _, upstream := range []*url.URL{nil, {Scheme: "http", Host: "169.254.169.254"}} {
		if err := checkMachine(upstream, gce); err == nil || !strings.Contains(err.Error(), "Google Compute Engine") {
			t.Errorf("with the upstream %v: %v", upstream, err)
		}
	}
	if err := checkMachine(nil, fstest.MapFS{"sys_vendor": {Data: []byte("Google\n")}, "product_name": {Data: []byte("Eve\n")}}); err != nil {
		t.Errorf("a Chromebook: %v", err)
	}
}
