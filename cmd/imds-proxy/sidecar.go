package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
)

// --wait tries to connect at each waitInterval, for up to waitTimeout.
const (
	waitTimeout  = 30 * time.Second
	waitInterval = 20 * time.Millisecond
)

// identityHeader is the value of X-IDENTITY-HEADER. It is no secret, since every container of the
// pod may have the pod's tokens. Like Metadata: true, it shows that the client can set a header,
// which an application that is tricked into a request cannot do.
const identityHeader = "imds-proxy"

// sidecarFlags holds the flags of the sidecar. Most of them are set straight in cfg.
type sidecarFlags struct {
	cfg            daemon.SidecarConfig
	identity       identityFlags
	provider       string
	printEnv, wait bool
	log            logFlags
}

func newSidecarCommand(clouds providers.Clouds) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sidecar",
		Short: "Answer one pod on its own loopback, where no proxy can run on the node",
		Long: `Sidecar serves one pod's identity on loopback, for virtual nodes and other places
without DaemonSets. It needs no privilege, init container, pod address or API server.
It intercepts nothing: give the pod's other containers the variables of --print-env.

Credentials come from the platform's metadata service, unless a token, secret or
certificate file is given. Then the metadata service is used only with --upstream.`,
		Example: `  # An AKS virtual node, which has neither managed nor workload identities
  imds-proxy sidecar --azure-client-id "$CLIENT_ID" --azure-tenant-id "$TENANT_ID" \
    --azure-client-secret-file /secrets/client-secret

  # An AWS role, from a projected service account token
  imds-proxy sidecar --aws-role arn:aws:iam::111122223333:role/payments \
    --aws-region eu-west-1 --token-file /tokens/aws

  # The variables that point SDKs at it
  export $(imds-proxy sidecar --provider azure --print-env)`,
		Args: cobra.NoArgs,
	}
	var f sidecarFlags
	f.add(cmd)
	cmd.RunE = f.log.logged(func(cmd *cobra.Command, log *zap.Logger, _ *daemon.LogQueue) error {
		switch addr := f.cfg.Listen; {
		case !addr.Addr().IsLoopback():
			return fmt.Errorf("--listen %s is not on loopback, and whoever reaches a sidecar gets its identity; use 127.0.0.1:%d", addr, addr.Port())
		case addr.Port() == 0:
			return fmt.Errorf("--listen %s has no port for the pod's SDKs to be pointed at", addr)
		case f.wait:
			return waitForSidecar(cmd.Context(), addr)
		case f.printEnv:
			return f.printEnvironment(cmd.OutOrStdout())
		}
		if err := f.completeConfig(cmd, clouds); err != nil {
			return err
		}
		f.cfg.Version, f.cfg.Logger = cli.Version(), log
		return daemon.RunSidecar(cmd.Context(), f.cfg)
	})
	return cmd
}

func (f *sidecarFlags) add(cmd *cobra.Command) {
	flags, cfg := cmd.Flags(), &f.cfg
	flags.SortFlags = false
	cli.ChoiceFlag(cmd, &f.provider, "provider", "", "the cloud to serve; auto picks the cloud of the given identity",
		append([]string{auto}, cloudNames(allClouds())...)...)
	cfg.Listen = netip.MustParseAddrPort("127.0.0.1:8169")
	flags.Var(addrValue{&cfg.Listen}, "listen", "loopback `ADDR`:PORT at which the sidecar answers the pod")
	flags.StringVar(&f.identity.awsRole, "aws-role", "", "`ROLE` to serve: an ARN, or the name of a role in the machine's account")
	addAWSFlags(flags, &cfg.Provider.AWS, "the machine's, or $AWS_REGION if there is no upstream")
	azure := &cfg.Provider.Azure
	azure.AppServiceHeader = identityHeader
	flags.StringSliceVar(&f.identity.azureClientIDs, "azure-client-id", nil, "client `ID` of an identity to serve; repeatable, and the first is the default")
	flags.StringSliceVar(&f.identity.azureResources, "azure-resource", nil,
		"`URI` of a resource whose token is prefetched; repeatable, and other resources are then refused")
	flags.StringVar(&azure.ClientSecretFile, "azure-client-secret-file", "", "`FILE` that holds the application's client secret")
	flags.StringVar(&azure.ClientCertificateFile, "azure-client-certificate-file", "", "`FILE` that holds the application's certificate and key, as PEM or PKCS#12")
	addAzureFlags(flags, azure)
	flags.StringVar(&f.identity.gcpAccount, "gcp-service-account", "",
		"`EMAIL` of the Google service account to impersonate, or the word direct to impersonate none; needs --token-file")
	addGCPFlags(flags, &cfg.Provider.GCP)
	flags.StringVar(&cfg.PolicyFile, "policy", "", "policy `FILE` whose rule for 127.0.0.1 gives the identity, in place of flags such as --aws-role")
	flags.StringVar(&cfg.TokenFile, "token-file", "", "`FILE` that holds a token to exchange for credentials, such as a projected service account token")
	addUpstreamFlag(cmd, &cfg.Provider.Upstream)
	addTokenlessFlag(cmd, &cfg.Tokenless)
	flags.DurationVar(&cfg.ShutdownDelay, "shutdown-delay", 0, "how long to keep serving after SIGTERM, while the pod's other containers stop")
	flags.BoolVar(&f.printEnv, "print-env", false, "print the environment variables that point SDKs at the sidecar, and exit")
	flags.BoolVar(&f.wait, "wait", false, "wait up to 30 seconds until a sidecar listens, and exit; use it in a probe or a hook")
	addLogFlags(cmd, &f.log)
	cmd.MarkFlagsMutuallyExclusive("print-env", "wait")
}

func waitForSidecar(ctx context.Context, addr netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for ; ctx.Err() == nil; lifecycle.Sleep(ctx, waitInterval) {
		if conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr.String()); err == nil {
			return conn.Close()
		}
	}
	return fmt.Errorf("no sidecar listens on %s; its log says why", addr)
}

// printEnvironment prints the variables that point a cloud's SDKs at the sidecar. It reads
// no secret and calls nothing, so it works on a laptop.
func (f *sidecarFlags) printEnvironment(out io.Writer) (err error) {
	cloud := providers.CloudName(f.provider)
	if f.provider == auto {
		if _, cloud, err = f.loadIdentity(); err != nil {
			return fmt.Errorf("%w; for --print-env, --provider is enough", err)
		}
	}
	host, region := f.cfg.Listen.String(), f.cfg.Provider.AWS.Region
	var variables []string
	switch origin := "http://" + host; cloud {
	case providers.AWS:
		variables = []string{"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + origin}
		// The region is checked, because a shell may evaluate the output.
		if !regexp.MustCompile(`^[a-z0-9-]*$`).MatchString(region) {
			return fmt.Errorf("--aws-region %q is not a region, such as eu-west-1", region)
		}
		if region != "" {
			variables = append(variables, "AWS_REGION="+region, "AWS_DEFAULT_REGION="+region)
		}
	case providers.Azure:
		variables = []string{
			"IDENTITY_ENDPOINT=" + origin + providers.AzureAppServicePath,
			"IDENTITY_HEADER=" + identityHeader,
			"AZURE_POD_IDENTITY_AUTHORITY_HOST=" + origin,
		}
	case providers.GCP:
		// Python's SDK looks for the server at GCE_METADATA_IP, and gcloud reads only GCE_METADATA_ROOT.
		variables = []string{"GCE_METADATA_HOST=" + host, "GCE_METADATA_IP=" + host, "GCE_METADATA_ROOT=" + host}
	}
	_, err = fmt.Fprintln(out, strings.Join(variables, "\n"))
	return err
}

// completeConfig checks the flags, and fills in the settings that follow from them.
func (f *sidecarFlags) completeConfig(cmd *cobra.Command, clouds providers.Clouds) error {
	cfg := &f.cfg
	if f.credentialFiles() > 0 && !cmd.Flags().Changed("upstream") {
		cfg.Provider.Upstream = nil
	}
	switch upstream := cfg.Provider.Upstream; {
	case f.credentialFiles() > 1:
		return errors.New("give only one of --token-file, --azure-client-secret-file and --azure-client-certificate-file")
	case cfg.ShutdownDelay < 0:
		return fmt.Errorf("--shutdown-delay %s is negative", cfg.ShutdownDelay)
	case upstream == nil:
		cfg.Provider.AWS.Region = cmp.Or(cfg.Provider.AWS.Region, os.Getenv("AWS_REGION"))
	case upstream.Path != "" || upstream.Host == cfg.Listen.String():
		return fmt.Errorf("--upstream %s must be the platform's metadata service, as a scheme and host", upstream)
	}
	rules, cloud, err := f.loadIdentity()
	cfg.Policy, cfg.Cloud, cfg.Check = rules, clouds.Named(cloud), f.checkPolicy
	return err
}

// credentialFiles counts the token, secret and certificate files that are given.
func (f *sidecarFlags) credentialFiles() int {
	files := []string{f.cfg.TokenFile, f.cfg.Provider.Azure.ClientSecretFile, f.cfg.Provider.Azure.ClientCertificateFile}
	return len(slices.DeleteFunc(files, func(file string) bool { return file == "" }))
}
