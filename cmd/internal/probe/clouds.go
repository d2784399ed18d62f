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

// sdk imitates how a cloud's clients get credentials.
type sdk struct {
	fetch func(context.Context, *client, *report.WhoAmI) (reply, error)
	// hostname, if set, is the name by which some of those clients call the metadata address.
	hostname string
}

var sdks = map[providers.CloudName]sdk{
	providers.AWS:   {fetch: fetchAWS},
	providers.Azure: {fetch: fetchAzure},
	providers.GCP:   {fetch: fetchGoogle, hostname: "metadata.google.internal"},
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
		if client, known := sdks[in.Cloud]; known {
			found := c.checkCloud(ctx, who, in, client)
			found.Check = string(in.Cloud)
			findings = append(findings, found)
		}
	}
	return findings
}

func (c *client) checkCloud(ctx context.Context, who *report.WhoAmI, in report.CloudStatus, client sdk) report.Finding {
	switch {
	case in.Source != "" && in.Refusal != nil:
		return failure("the identity from %s is refused: %v", in.Source, in.Refusal)
	case len(in.Identities) == 0:
		return finding(report.NotChecked, "the pod has no identity there; give a --namespace and --service-account that have one")
	case slices.Contains(in.Identities, string(providers.ViaNode)):
		return finding(report.NotChecked, "%s gives the pod the node's identity, which is not fetched", in.Source)
	}
	switch got, err := client.fetch(ctx, c, who); {
	case err != nil:
		return failure("no credentials for %s: %v", in.Identities[0], err)
	case got.reason == providers.ReasonResourceNotAllowed:
		return finding(report.NotChecked, "%s is confined to other resources", in.Identities[0])
	case got.status != http.StatusOK:
		return failure("no credentials for %s: %s", in.Identities[0], got)
	}
	return finding(report.OK, "got credentials for %s", in.Identities[0])
}

// checkNames looks up the names that federated clouds' clients call.
func (c *client) checkNames(ctx context.Context, federated []providers.CloudName) (findings []report.Finding) {
	for _, cloud := range federated {
		if name := sdks[cloud].hostname; name != "" {
			found := c.checkName(ctx, name)
			found.Check = "dns"
			findings = append(findings, found)
		}
	}
	return findings
}

func (c *client) checkName(ctx context.Context, name string) report.Finding {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	want := service.Addr().String()
	fix := []string{
		"# Add this to the Corefile of CoreDNS, and of NodeLocal DNSCache. Go programs in any pod may then think that they run on Google.",
		"# " + name + ":53 {", "#     hosts {", "#         " + want + " " + name, "#     }", "# }",
	}
	switch addrs, err := c.lookup(ctx, name); {
	case err != nil:
		// This is only a warning, because the operator may choose to leave the name out of DNS.
		return finding(report.Warning, "Google's Python, Java and Go clients and gcloud will fail: %v", err).WithFix(fix...)
	case !slices.Equal(slices.Compact(addrs), []string{want}):
		return failure("%s is %s, not %s, so clients ask another host for their credentials", name, strings.Join(addrs, ", "), want).WithFix(fix...)
	}
	return finding(report.OK, "%s is %s", name, want)
}
