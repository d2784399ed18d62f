package providers_test

import (
	"net/http"
	"strings"

	"github.com/imds-proxy/imds-proxy/loadtest/providertest"
	"github.com/imds-proxy/imds-proxy/providers"
)

// machinePaths are those by which agents decide where they run.
var machinePaths = []string{
	"/latest/meta-data/", "/latest/meta-data/instance-id", "/latest/meta-data/hostname", "/latest/meta-data/ami-id",
	"/latest/meta-data/instance-type", "/latest/dynamic/instance-identity/document", "/latest/user-data",
	"/metadata/instance", "/metadata/instance/compute", "/metadata/attested/document", "/metadata/scheduledevents", "/metadata/versions",
	"/computeMetadata/v1/instance/id", "/computeMetadata/v1/instance/name", "/computeMetadata/v1/instance/hostname",
	"/computeMetadata/v1/instance/zone", "/computeMetadata/v1/instance/machine-type", "/computeMetadata/v1/instance/attributes/cluster-name",
}

// nativePaths belong to clouds that a federated one may share a node with.
var nativePaths = []string{
	"/", "/hetzner/v1/metadata/instance-id", "/metadata/v1/id", "/metadata/v1.json", "/opc/v2/instance/",
	"/openstack/latest/meta_data.json", "/latest/meta-data/instance-id", "/2009-04-04/meta-data/hostname", "/imds-proxy/whoami",
}

// federatedChecks apply where Config.Federated is set.
var federatedChecks = []check{
	{"it owns the requests of its SDKs, and none of a native service's", func(n *node) {
		pod := n.Pod("api")
		n.Ask(func(r *http.Request) providertest.Answer {
			if !n.Owns(r) {
				n.Errorf("it does not own %s %s", r.Method, r.URL)
			}
			return pod.Send(n, n.Provider, r)
		})
		for _, path := range nativePaths {
			if n.Owns(providertest.Request(http.MethodGet, path, "")) {
				n.Errorf("it owns %s", path)
			}
		}
	}},
	{"it never describes a machine, even if given an upstream", func(n *node) {
		cloud := n.emulated
		cloud.Config.Upstream = providertest.Upstream()
		n = newNode(n.T, cloud)
		pod := n.Pod("api")
		pod.Grant.AllowGroups = []providers.PathGroup{providers.GroupUserData, providers.GroupSignedIdentity, providers.GroupUnlisted}
		for _, path := range machinePaths {
			r := providertest.Request(http.MethodGet, path+"?api-version=2021-02-01", "", "Metadata: true", "Metadata-Flavor: Google")
			if !n.Owns(r) {
				continue // the home cloud answers
			}
			got := pod.Send(n, n.Provider, r)
			// Any other reason would raise an Event for each agent that looks.
			if got.Status != http.StatusNotFound || got.Refusal == nil || got.Refusal.Reason != providers.ReasonProbe {
				n.Errorf("%s: got %d %s (%#v)", path, got.Status, got.Body, got.Refusal)
			}
		}
	}},
	{"discovery calls nothing", func(n *node) {
		n.outage()
		if found, err := n.Discover(n.Context()); err != nil || found.Cloud == "" || found.CredentialService == "" || n.Issuer.Count("") != 0 {
			n.Errorf("got %+v, %v after %d calls", found, err, n.Issuer.Count(""))
		}
	}},
	{"a missing setting is named by its flag", func(n *node) {
		_, err := n.New(providers.Config{Federated: true, TokenKey: n.Config.TokenKey, Tokens: n.Config.Tokens})
		if err == nil || n.RequiredFlag == "" || !strings.Contains(err.Error(), n.RequiredFlag) {
			n.Errorf("got %v, want an error that names %q", err, n.RequiredFlag)
		}
	}},
}
