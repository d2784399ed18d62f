package probe

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

// fetchers imitate how each cloud's SDKs get credentials.
var fetchers = map[providers.CloudName]func(context.Context, *client, *report.WhoAmI) (reply, error){
	providers.AWS: fetchAWS, providers.Azure: fetchAzure, providers.GCP: fetchGoogle,
}

func fetchAWS(ctx context.Context, c *client, _ *report.WhoAmI) (reply, error) {
	token, err := c.send(ctx, service, request{method: http.MethodPut, path: "/latest/api/token", header: "X-aws-ec2-metadata-token-ttl-seconds", value: "60"})
	if err != nil || token.status != http.StatusOK {
		return token, err
	}
	ask := request{method: http.MethodGet, path: "/latest/meta-data/iam/security-credentials/", header: "X-aws-ec2-metadata-token", value: string(token.body)}
	role, err := c.send(ctx, service, ask)
	if err != nil || role.status != http.StatusOK {
		return role, err
	}
	ask.path, ask.secret = ask.path+string(role.body), true
	return c.send(ctx, service, ask)
}

func fetchAzure(ctx context.Context, c *client, who *report.WhoAmI) (reply, error) {
	resource := "https://management.azure.com/"
	if who.Grant != nil && len(who.Grant.Azure) > 0 && len(who.Grant.Azure[0].Resources) > 0 {
		resource = who.Grant.Azure[0].Resources[0]
	}
	path := "/metadata/identity/oauth2/token?api-version=2018-02-01&resource=" + url.QueryEscape(resource)
	return c.send(ctx, service, request{method: http.MethodGet, path: path, header: "Metadata", value: "true", secret: true})
}

func fetchGoogle(ctx context.Context, c *client, _ *report.WhoAmI) (reply, error) {
	const path = "/computeMetadata/v1/instance/service-accounts/default/token"
	return c.send(ctx, service, request{method: http.MethodGet, path: path, header: "Metadata-Flavor", value: "Google", secret: true})
}

// checkCredentials fetches credentials in each cloud in which the pod has an identity of its own.
func (c *client) checkCredentials(ctx context.Context, who *report.WhoAmI, federated []providers.CloudName) (findings []report.Finding) {
	clouds := who.Clouds
	for _, name := range federated {
		if !slices.ContainsFunc(clouds, func(in report.CloudStatus) bool { return in.Cloud == name }) {
			clouds = append(clouds, report.CloudStatus{Cloud: name})
		}
	}
	for _, in := range clouds {
		if fetchers[in.Cloud] != nil {
			found := c.checkCloud(ctx, who, in)
			found.Check = string(in.Cloud)
			findings = append(findings, found)
		}
	}
	return findings
}

func (c *client) checkCloud(ctx context.Context, who *report.WhoAmI, in report.CloudStatus) report.Finding {
	switch {
	case in.Source != "" && in.Refusal != nil:
		return failure("the identity from %s is refused: %v", in.Source, in.Refusal)
	case len(in.Identities) == 0:
		return finding(report.NotChecked, "the pod has no identity there; give a --namespace and --service-account that have one")
	case slices.Contains(in.Identities, string(providers.ViaNode)):
		return finding(report.NotChecked, "%s gives the pod the node's identity, which is not fetched", in.Source)
	}
	switch got, err := fetchers[in.Cloud](ctx, c, who); {
	case err != nil:
		return failure("no credentials for %s: %v", in.Identities[0], err)
	case got.reason == providers.ReasonResourceNotAllowed:
		return finding(report.NotChecked, "%s is confined to other resources", in.Identities[0])
	case got.status != http.StatusOK:
		return failure("no credentials for %s: %s", in.Identities[0], got)
	}
	return finding(report.OK, "got credentials for %s", in.Identities[0])
}

// checkGoogleName looks up the name by which some of Google's clients call the metadata address.
func (c *client) checkGoogleName(ctx context.Context) report.Finding {
	const name = "metadata.google.internal"
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	want := service.Addr().String()
	const fix = "# Make the name resolve to the metadata address: see docs/anywhere.md#googles-dns-name."
	switch addrs, err := c.lookup(ctx, name); {
	case err != nil:
		// This is only a warning, because the operator may choose to leave the name out of DNS.
		return finding(report.Warning, "Google's Python, Java and Go clients and gcloud will fail: %v", err).WithFix(fix)
	case !slices.Equal(slices.Compact(addrs), []string{want}):
		return failure("%s is %s, not %s, so clients ask another host for their credentials", name, strings.Join(addrs, ", "), want).WithFix(fix)
	}
	return finding(report.OK, "%s is %s", name, want)
}
