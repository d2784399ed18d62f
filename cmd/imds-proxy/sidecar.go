package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/clouds"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

const sidecarWait = 30 * time.Second

type sidecarFlags struct {
	*pflag.FlagSet
	config         daemon.SidecarConfig
	clouds         []clouds.Sidecar
	provider       string
	listen         addrValue
	printEnv, wait bool
	log            logFlags
}

func newSidecarCommand(built []providers.Cloud) *cobra.Command {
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
	cmd.RunE = f.log.logged(func(cmd *cobra.Command, log processLog) error {
		if err := daemon.CheckListen(f.listen.AddrPort); err != nil {
			return err
		}
		switch {
		case f.wait:
			ctx, cancel := context.WithTimeout(cmd.Context(), sidecarWait)
			defer cancel()
			return daemon.Wait(ctx, f.listen.AddrPort)
		case f.printEnv:
			return f.printEnvironment(cmd)
		}
		cfg, err := f.resolve(built, log.Logger)
		if err != nil {
			return err
		}
		proxy, err := daemon.NewSidecar(cfg)
		if err != nil {
			return err
		}
		return proxy.Run(cmd.Context())
	})
	return cmd
}

func (f *sidecarFlags) add(cmd *cobra.Command) {
	flags, cfg := cmd.Flags(), &f.config
	f.FlagSet, flags.SortFlags = flags, false
	cli.ChoiceFlag(cmd, &f.provider, "provider", "", "the cloud; auto goes by the identity", append([]string{clouds.Auto}, clouds.Names()...)...)
	f.listen.AddrPort = netip.MustParseAddrPort("127.0.0.1:8169")
	flags.Var(&f.listen, "listen", "loopback `ADDR`:PORT at which the pod is answered")
	for _, cloud := range clouds.All() {
		f.clouds = append(f.clouds, cloud.SidecarFlags(flags, &cfg.Provider))
	}
	flags.StringVar(&cfg.PolicyFile, "policy", "", "policy `FILE`, in place of an identity's flags; its rule for 127.0.0.1 applies")
	flags.StringVar(&cfg.TokenFile, "token-file", "", "`FILE` of a token to exchange, such as a projected service account token")
	addUpstreamFlag(cmd, &cfg.Provider.Upstream)
	flags.BoolVar(&cfg.Tokenless, "tokenless-credentials", false, "serve credentials without the session token or the Metadata header")
	flags.DurationVar(&cfg.ShutdownDelay, "shutdown-delay", 0, "how long to go on serving after SIGTERM, while the pod's other containers stop")
	flags.BoolVar(&f.printEnv, "print-env", false, "print the variables that point SDKs at the sidecar, and exit")
	flags.BoolVar(&f.wait, "wait", false, "wait up to 30 s for a sidecar to listen, and exit; for a probe or a hook")
	addLogFlags(cmd, &f.log)
	cmd.MarkFlagsMutuallyExclusive("print-env", "wait")
}

// printEnvironment reads no secret and calls nothing, so it works on a laptop.
func (f *sidecarFlags) printEnvironment(cmd *cobra.Command) error {
	granted, err := f.policy()
	if err != nil && f.provider == clouds.Auto {
		return fmt.Errorf("%w; for --print-env, --provider is enough", err)
	}
	cloud, err := f.cloud(granted)
	if err != nil {
		return err
	}
	variables, err := cloud.Variables("http://" + f.listen.String())
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), strings.Join(variables, "\n"))
	}
	return err
}

// given picks the flags that have a value.
func (f *sidecarFlags) given(names ...string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return strings.Trim(f.Lookup(name).Value.String(), "[]") == "" })
}

// proofs lists the flags of the sources of credentials that are not the metadata service.
func (f *sidecarFlags) proofs() []string {
	names := []string{"token-file"}
	for _, cloud := range f.clouds {
		names = append(names, cloud.ProofFlags...)
	}
	return f.given(names...)
}

func (f *sidecarFlags) policy() (*policy.Policy, error) {
	var naming, describing []string
	for _, cloud := range f.clouds {
		naming, describing = append(naming, cloud.IdentityFlags[0]), append(describing, f.given(cloud.IdentityFlags...)...)
	}
	switch file := f.config.PolicyFile; {
	case file != "" && len(describing) > 0:
		return nil, fmt.Errorf("--policy is set beside --%s; give the identity in one place", describing[0])
	case file != "":
		return policy.Load(file)
	case len(f.given(naming...)) == 0:
		return nil, fmt.Errorf("no identity is given; use --%s or --policy", strings.Join(naming, ", --"))
	}
	return daemon.PolicyOf(func(rule *policy.Rule) {
		for _, cloud := range f.clouds {
			if len(f.given(cloud.IdentityFlags[0])) > 0 {
				cloud.Grant(rule, len(f.proofs()) > 0)
			}
		}
	})
}

// cloud is that of --provider, or else the only one in which the pod has an identity.
func (f *sidecarFlags) cloud(granted *policy.Policy) (clouds.Sidecar, error) {
	names := []providers.CloudName{providers.CloudName(f.provider)}
	if f.provider == clouds.Auto {
		var err error
		if names, err = daemon.CloudsOf(granted); err != nil {
			return clouds.Sidecar{}, err
		}
	}
	for _, cloud := range f.clouds {
		if len(names) == 1 && cloud.Cloud == names[0] {
			return cloud, nil
		}
	}
	return clouds.Sidecar{}, errors.New("the identity does not show which cloud this is; set --provider")
}

func (f *sidecarFlags) resolve(built []providers.Cloud, log *zap.Logger) (_ daemon.SidecarConfig, err error) {
	cfg, proofs := &f.config, f.proofs()
	cfg.Listen, cfg.Version, cfg.Logger = f.listen.AddrPort, cli.Version(), log
	if len(proofs) > 0 && !f.Changed("upstream") {
		cfg.Provider.Upstream = nil
	}
	if cfg.Policy, err = f.policy(); err != nil {
		return *cfg, err
	}
	if cfg.Flags, err = f.cloud(cfg.Policy); err != nil {
		return *cfg, err
	}
	name, upstream := cfg.Flags.Cloud, cfg.Provider.Upstream
	candidates := clouds.Homes(built, string(name))
	switch {
	case len(candidates) == 0:
		return *cfg, fmt.Errorf("--provider %s is not built into this program", name)
	case cfg.PolicyFile == "" && len(f.given(cfg.Flags.IdentityFlags[0])) == 0:
		return *cfg, fmt.Errorf("--provider is %s, and the identity is on another cloud", name)
	case len(proofs) > 1:
		return *cfg, fmt.Errorf("give only one of --%s", strings.Join(proofs, " and --"))
	case upstream != nil && (upstream.Path != "" || upstream.Host == cfg.Listen.String()):
		return *cfg, fmt.Errorf("--upstream %s must be the platform's metadata service, as a scheme and host", upstream)
	case cfg.ShutdownDelay < 0:
		return *cfg, fmt.Errorf("--shutdown-delay %s is negative", cfg.ShutdownDelay)
	}
	cfg.Cloud, cfg.HasProof = candidates[0], cfg.TokenFile != "" || len(f.given(cfg.Flags.ProofFlags...)) > 0
	if cfg.Flags.Complete != nil {
		cfg.Flags.Complete()
	}
	return *cfg, nil
}
