package main

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

type serveFlags struct {
	provider, callers, intercept     string
	policyFile, policyConfigMap      string
	annotations, federate, netnsDirs []string
	listen                           listenValue
	adminListen                      netip.AddrPort
	stateDir                         upgrade.Dir
	instance                         string
	kubernetes                       daemon.KubernetesConfig
	settings                         providers.Config
	uplinkGuard, tokenless           bool
	rateLimit                        int
	log                              logFlags
}

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Answer pods' requests to the metadata address",
		Long: `Serve listens at the metadata address inside each pod's network namespace, and answers
each request as the policy says. Run it as root, with NET_ADMIN and SYS_ADMIN, on the
node's network.

The rules stay when it ends, so that pods are refused rather than given the node's
identity; 'imds-proxy intercept remove' takes them away. Started beside a running
proxy, it takes over from that one once it is ready.`,
		Example: `  # On a Kubernetes node, as the chart runs it
  imds-proxy serve --node-name "$NODE" --policy-configmap kube-system/imds-proxy

  # On bare metal, where pods may have identities in AWS and Azure
  imds-proxy serve --node-name "$NODE" --policy policy.yaml --provider none \
    --federate aws,azure --aws-region eu-west-1 --azure-tenant-id "$TENANT_ID"

  # On a Docker host, where rules match containers by their addresses
  imds-proxy serve --callers static --policy /etc/imds-proxy/policy.yaml`,
		Args: cobra.NoArgs,
	}
	var f serveFlags
	f.add(cmd)
	cmd.RunE = f.log.logged(func(cmd *cobra.Command, log processLog) error {
		if f.intercept == "none" && !cmd.Flags().Changed("uplink-guard") {
			f.uplinkGuard = false
		}
		cfg, err := f.config(cmd)
		if err != nil {
			return err
		}
		keepSmall()
		cfg.Settings, cfg.Logger = settingsInForce(cmd), log.Logger
		cfg.LostLogLines = log.lost
		proxy, err := daemon.New(cfg)
		if err != nil {
			return err
		}
		return proxy.Run(cmd.Context())
	})
	return cmd
}

func (f *serveFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.SortFlags = false
	cli.ChoiceFlag(cmd, &f.provider, "provider", "", "the node's cloud", homeChoices()...)
	flags.StringSliceVar(&f.federate, "federate", nil,
		"`LIST` of other clouds whose identities pods may have, for their service account tokens: "+strings.Join(cloudNames(allProviders()), ", "))
	cli.ChoiceFlag(cmd, &f.callers, "callers", "", "what callers are", "kubernetes", "static")
	flags.StringVar(&f.policyFile, "policy", "", "policy `FILE`, reloaded when it changes")
	flags.StringVar(&f.policyConfigMap, "policy-configmap", "", "`NS/NAME` of a ConfigMap whose key policy.yaml is the policy")
	flags.StringSliceVar(&f.annotations, "annotations", policy.DefaultSources.Names(),
		"`LIST` of the annotations that may name an identity; also aad-pod-identity, gke, or none")
	cli.ChoiceFlag(cmd, &f.intercept, "intercept", "", "how pods are sent here", "nftables", "none")
	addUplinkGuardFlag(cmd, &f.uplinkGuard)
	addNetnsDirFlag(cmd, &f.netnsDirs)
	flags.Var(&f.listen, "listen", "`ADDR`:PORT of a plain listener, for --intercept none; repeatable")
	addUpstreamFlag(cmd, &f.settings.Upstream)
	f.adminListen = netip.MustParseAddrPort("127.0.0.1:9169")
	flags.Var(addrValue{&f.adminListen}, "admin-listen", "`ADDR`:PORT of /healthz, /readyz and /metrics")
	addStateDirFlag(cmd, &f.stateDir)
	addInstanceFlag(cmd, &f.instance)
	addNodeFlags(cmd, &f.kubernetes)
	flags.StringVar(&f.kubernetes.CNICacheDir, "cni-cache-dir", "/var/lib/cni", "`DIR` of the container runtime's CNI cache")
	for _, cloud := range allClouds() {
		cloud.addServeFlags(flags, &f.settings)
	}
	addTokenlessFlag(cmd, &f.tokenless)
	flags.IntVar(&f.rateLimit, "pod-rate-limit", 1000, "requests a second that one pod may send; 0 is no limit")
	addLogFlags(cmd, &f.log)
}

func addInstanceFlag(cmd *cobra.Command, target *string) {
	cmd.Flags().StringVar(target, "instance", "", "`ID` that tells this process from another on the node, such as its pod's UID")
}

// addNodeFlags adds the flags that lead to this node's object in the API server.
func addNodeFlags(cmd *cobra.Command, target *daemon.KubernetesConfig) {
	cmd.Flags().StringVar(&target.Kubeconfig, "kubeconfig", "", "kubeconfig `FILE` (default: in-cluster)")
	cmd.Flags().StringVar(&target.NodeName, "node-name", "", "`NAME` of this node in the cluster")
	cmd.Flags().StringVar(&target.StartupTaint, "startup-taint", "", "`KEY` of a taint to lift from this node")
}

// settleUpstream leaves a node that is in no cloud without an upstream, unless one
// was given: there, any neighbour could answer at the metadata address.
func (f *serveFlags) settleUpstream(cmd *cobra.Command) error {
	switch upstream := f.settings.Upstream; {
	case f.provider == string(providers.None) && (upstream == nil || !cmd.Flags().Changed("upstream")):
		f.settings.Upstream = nil
	case upstream == nil:
		return errors.New("--upstream is empty; give the metadata service's URL, or leave the flag out")
	case upstream.Path != "":
		return fmt.Errorf("--upstream %s has a path; give only the scheme and host", upstream)
	}
	return nil
}

// config reports all that is wrong with the flags at once.
func (f *serveFlags) config(cmd *cobra.Command) (daemon.Config, error) {
	faults := []error{f.settleUpstream(cmd)}
	refuseIf := func(wrong bool, format string, args ...any) {
		if wrong {
			faults = append(faults, fmt.Errorf(format, args...))
		}
	}
	cfg := daemon.Config{
		Clouds: homeClouds(f.provider), Provider: f.settings,
		PolicyFile: f.policyFile, Tokenless: f.tokenless, RateLimit: f.rateLimit,
		Intercept: f.intercept != "none", UplinkGuard: f.uplinkGuard, NetnsDirs: f.netnsDirs,
		Listen: f.listen.addrs, AdminListen: f.adminListen,
		StateDir: f.stateDir, Instance: f.instance, Version: cli.Version(),
	}

	var err error
	cfg.Sources, err = policy.ParseSources(f.annotations)
	refuseIf(err != nil, "--annotations: %w", err)
	cfg.Federated, err = federatedClouds(f.federate)
	refuseIf(err != nil, "--federate: %w", err)
	refuseIf(slices.ContainsFunc(cfg.Federated, func(c providers.Cloud) bool { return string(c.Name) == f.provider }),
		"--federate lists %s, which is the node's own cloud; leave it out", f.provider)
	faults = append(faults, allProviders().CheckMachine(cfg.Provider.Upstream))
	refuseIf(f.stateDir == "", "--state-dir is empty; give a directory, or leave the flag out")
	refuseIf(f.rateLimit < 0, "--pod-rate-limit %d is negative; 0 turns the limit off", f.rateLimit)
	refuseIf(cfg.Intercept && len(cfg.Listen) > 0,
		"--listen is only for --intercept none, since pods are answered inside their own network namespaces; leave it out, and see CHANGELOG.md")
	refuseIf(!cfg.Intercept && f.callers != "static",
		"--intercept none needs --callers static, since a source address does not prove which pod is calling; see CHANGELOG.md")
	refuseIf(!cfg.Intercept && len(cfg.Listen) == 0, "--intercept none needs --listen, the address at which callers are answered")
	refuseIf(slices.Contains(cfg.Listen, cfg.AdminListen), "--listen and --admin-listen are both %s; give each its own port", cfg.AdminListen)
	refuseIf(f.policyFile != "" && f.policyConfigMap != "", "--policy and --policy-configmap are both set; choose one")

	if f.callers == "static" {
		refuseIf(f.policyConfigMap != "", "--policy-configmap needs --callers kubernetes; use --policy FILE")
		refuseIf(len(cfg.Federated) > 0, "--federate needs --callers kubernetes, since it exchanges service account tokens")
		refuseIf(f.kubernetes.StartupTaint != "", "--startup-taint needs --callers kubernetes")
		return cfg, errors.Join(faults...)
	}
	cfg.Kubernetes = &f.kubernetes
	refuseIf(f.kubernetes.NodeName == "", "--callers kubernetes needs --node-name; outside Kubernetes, use --callers static")
	if f.policyConfigMap != "" {
		namespace, name, _ := strings.Cut(f.policyConfigMap, "/")
		refuseIf(namespace == "" || name == "" || strings.Contains(name, "/"), "--policy-configmap %q is not NAMESPACE/NAME", f.policyConfigMap)
		cfg.Kubernetes.PolicyConfigMap = types.NamespacedName{Namespace: namespace, Name: name}
	}
	return cfg, errors.Join(faults...)
}
