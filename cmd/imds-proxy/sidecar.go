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
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// These limit --wait.
const (
	waitTimeout  = 30 * time.Second
	waitInterval = 20 * time.Millisecond
)

type sidecarFlags struct {
	*pflag.FlagSet
	cfg            daemon.SidecarConfig
	clouds         []cloud
	provider       string
	printEnv, wait bool
	log            logFlags
}

func newSidecarCommand(clouds []cloud) *cobra.Command {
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
	f := sidecarFlags{FlagSet: cmd.Flags(), clouds: clouds}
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
		if err := f.completeConfig(); err != nil {
			return err
		}
		f.cfg.Version, f.cfg.Logger = cli.Version(), log
		return daemon.RunSidecar(cmd.Context(), f.cfg)
	})
	return cmd
}

func (f *sidecarFlags) add(cmd *cobra.Command) {
	cfg := &f.cfg
	f.SortFlags = false
	cli.ChoiceFlag(cmd, &f.provider, "provider", "", "the cloud to serve; auto picks the cloud of the given identity",
		append([]string{auto}, cloudNames(allProviders())...)...)
	cfg.Listen = netip.MustParseAddrPort("127.0.0.1:8169")
	f.Var(addrValue{&cfg.Listen}, "listen", "loopback `ADDR`:PORT at which the sidecar answers the pod")
	for _, cloud := range f.clouds {
		cloud.addSidecarFlags(f.FlagSet, &cfg.Provider)
	}
	f.StringVar(&cfg.PolicyFile, "policy", "", "policy `FILE` whose rule for 127.0.0.1 gives the identity, in place of flags such as --aws-role")
	f.StringVar(&cfg.TokenFile, "token-file", "", "`FILE` that holds a token to exchange for credentials, such as a projected service account token")
	addUpstreamFlag(cmd, &cfg.Provider.Upstream)
	addTokenlessFlag(cmd, &cfg.Tokenless)
	f.DurationVar(&cfg.ShutdownDelay, "shutdown-delay", 0, "how long to keep serving after SIGTERM, while the pod's other containers stop")
	f.BoolVar(&f.printEnv, "print-env", false, "print the environment variables that point SDKs at the sidecar, and exit")
	f.BoolVar(&f.wait, "wait", false, "wait up to 30 seconds until a sidecar listens, and exit; use it in a probe or a hook")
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

// printEnvironment reads no secret and calls nothing, so it works on a laptop.
func (f *sidecarFlags) printEnvironment(out io.Writer) error {
	rules, err := f.policy()
	if err != nil && f.provider == auto {
		return fmt.Errorf("%w; for --print-env, --provider is enough", err)
	}
	cloud, err := f.chooseCloud(rules)
	if err != nil {
		return err
	}
	variables, err := cloud.variables("http://"+f.cfg.Listen.String(), f.cfg.Provider)
	if err == nil {
		_, err = fmt.Fprintln(out, strings.Join(variables, "\n"))
	}
	return err
}

// completeConfig checks the flags, and fills in the settings that follow from them.
func (f *sidecarFlags) completeConfig() (err error) {
	cfg, files := &f.cfg, f.credentialFiles()
	if len(files) > 0 && !f.Changed("upstream") {
		cfg.Provider.Upstream = nil
	}
	upstream := cfg.Provider.Upstream
	if upstream == nil {
		cfg.Provider.AWS.Region = cmp.Or(cfg.Provider.AWS.Region, os.Getenv("AWS_REGION"))
	}
	if cfg.Policy, err = f.policy(); err != nil {
		return err
	}
	cloud, err := f.chooseCloud(cfg.Policy)
	switch {
	case err != nil:
		return err
	case cfg.PolicyFile == "" && len(f.given(cloud.identityFlags[0])) == 0:
		return fmt.Errorf("--provider is %s, and the identity is on another cloud", cloud.Name)
	case len(files) > 1:
		return fmt.Errorf("give only one of --%s", strings.Join(files, " and --"))
	case upstream != nil && (upstream.Path != "" || upstream.Host == cfg.Listen.String()):
		return fmt.Errorf("--upstream %s must be the platform's metadata service, as a scheme and host", upstream)
	case cfg.ShutdownDelay < 0:
		return fmt.Errorf("--shutdown-delay %s is negative", cfg.ShutdownDelay)
	}
	cfg.Cloud = cloud.Cloud
	cfg.Check = func(rules *policy.Policy) error { return f.checkPolicy(cloud, rules) }
	_, err = sidecarRule(cfg.Policy)
	return err
}

// policy loads --policy, or else makes a policy of one rule from the identity's flags.
func (f *sidecarFlags) policy() (*policy.Policy, error) {
	var required, given []string
	for _, cloud := range f.clouds {
		required = append(required, cloud.identityFlags[0])
		given = append(given, f.given(cloud.identityFlags...)...)
	}
	switch file := f.cfg.PolicyFile; {
	case file != "" && len(given) > 0:
		return nil, fmt.Errorf("--policy is set beside --%s; give the identity in one place", given[0])
	case file != "":
		return policy.Load(file)
	case len(f.given(required...)) == 0:
		return nil, fmt.Errorf("no identity is given; use --%s or --policy", strings.Join(required, ", --"))
	}
	// The rule's name becomes the AWS session's name, and a pod's host name is the pod's name.
	host, _ := os.Hostname()
	rule := policy.Rule{Name: cmp.Or(host, "sidecar"), Match: policy.Match{CIDRs: []string{daemon.SidecarCaller.Addr.String()}}}
	for _, cloud := range f.clouds {
		if len(f.given(cloud.identityFlags[0])) > 0 {
			cloud.grant(&rule, len(f.credentialFiles()) > 0)
		}
	}
	return policyOf(rule)
}

// policyOf writes a rule out and parses it, so that flags are checked as a file would be.
func policyOf(rule policy.Rule) (*policy.Policy, error) {
	text, err := policy.Document{Version: policy.Version, Rules: []policy.Rule{rule}}.YAML()
	if err != nil {
		return nil, err
	}
	parsed, err := policy.Parse("flags", text)
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		var causes []error
		for _, problem := range problems {
			causes = append(causes, fmt.Errorf("in the identity's flags: %s", problem.Cause))
		}
		return nil, errors.Join(causes...)
	}
	return parsed, err
}

// chooseCloud returns the cloud of --provider, or else the only cloud in which the pod has an identity.
func (f *sidecarFlags) chooseCloud(rules *policy.Policy) (cloud, error) {
	names := []providers.CloudName{providers.CloudName(f.provider)}
	if f.provider == auto {
		rule, err := sidecarRule(rules)
		if err != nil {
			return cloud{}, err
		}
		names = rule.Clouds()
	}
	for _, cloud := range f.clouds {
		if len(names) == 1 && cloud.Name == names[0] {
			return cloud, nil
		}
	}
	return cloud{}, errors.New("the identity does not show which cloud this is; set --provider")
}

func sidecarRule(rules *policy.Policy) (policy.Rule, error) {
	rule, ok := rules.RuleOf(daemon.SidecarCaller)
	if !ok {
		return rule, fmt.Errorf("no rule of the policy matches a sidecar's only caller; give one match: {cidrs: [%s]}", daemon.SidecarCaller.Addr)
	}
	return rule, nil
}

// checkPolicy checks that each identity of the pod has a source of credentials. A policy
// with no rule for the pod passes, since a reload may revoke the identity that way.
func (f *sidecarFlags) checkPolicy(cloud cloud, rules *policy.Policy) error {
	rule, _ := sidecarRule(rules)
	var problems []error
	if cloud.checkSidecar != nil {
		problems = append(problems, cloud.checkSidecar(rule, f.cfg.Provider))
	}
	files := append([]string{"token-file"}, cloud.credentialFlags...)
	for _, id := range rule.Identities(cloud.Name) {
		switch needsFile := policy.ExchangesToken(id.Via); {
		case needsFile && len(f.given(files...)) == 0:
			problems = append(problems, fmt.Errorf("rule %q: via: %s needs --%s", rule.Name, id.Via, strings.Join(files, " or --")))
		case !needsFile && f.cfg.Provider.Upstream == nil:
			problems = append(problems, fmt.Errorf("rule %q: via: %s needs the metadata service; "+
				"give --upstream, which a token, secret or certificate file otherwise turns off", rule.Name, id.Via))
		}
	}
	return errors.Join(problems...)
}

// credentialFiles lists the given flags that name a token, secret or certificate file.
func (f *sidecarFlags) credentialFiles() []string {
	names := []string{"token-file"}
	for _, cloud := range f.clouds {
		names = append(names, cloud.credentialFlags...)
	}
	return f.given(names...)
}

// given returns the names of those flags that have a value.
func (f *sidecarFlags) given(names ...string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return strings.Trim(f.Lookup(name).Value.String(), "[]") == "" })
}
