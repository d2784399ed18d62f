package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/proxy/daemon"
	"github.com/imds-proxy/imds-proxy/proxy/fence"
	"github.com/imds-proxy/imds-proxy/proxy/podnet"
	"github.com/imds-proxy/imds-proxy/proxy/report"
	"github.com/imds-proxy/imds-proxy/proxy/upgrade"
)

// cleanDelay lets a running proxy answer the last connections that the pods' rules sent to it.
const cleanDelay = 500 * time.Millisecond

func newInterceptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "intercept",
		Short: "Install, show or remove the rules that keep pods from the real metadata service",
		Long: `On the node, the fence drops what pods send to the real service. It is an nftables table
named imds-proxy, and the uplink guard, an eBPF program that catches what skips netfilter.
In each pod, rules of the same name hand requests to the proxy. serve installs and repairs
them all, and leaves them when it exits, so that pods are refused rather than let through.
These commands need root with NET_ADMIN and SYS_ADMIN, in the node's network namespace.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newInterceptInstallCommand(), newInterceptShowCommand(), newInterceptRemoveCommand())
	return cmd
}

func newInterceptInstallCommand() *cobra.Command {
	var stateDir upgrade.Dir
	var uplinkGuard bool
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Install the fence, so that pods get no answer until a proxy runs",
		Long: `Run this at boot, before kubelet or Docker starts anything: until there is a fence, pods
reach the real metadata service. The fence of a running proxy is left as it is.`,
		Example: "  imds-proxy intercept install",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// A running proxy's fence is left alone, since it may have other settings or be another release's.
			if found, err := fence.Inspect(); err == nil && found.Installed && stateDir.InUse(cmd.Context()) {
				_, err := fmt.Fprintln(cmd.OutOrStdout(), "Nothing changed: a running proxy keeps the rules.")
				return err
			}
			nodeFence := fence.New(fence.Config{Table: true, UplinkGuard: uplinkGuard, Logger: zap.NewNop()})
			if err := nodeFence.Install(); err != nil {
				return err
			}
			for _, part := range nodeFence.Status().MissingParts {
				cmd.PrintErrf("warning: the %s guard is missing: %s\n", part.Name, part.Reason)
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), "Installed. Pods get no answer at the metadata address until a proxy runs.")
			return err
		},
	}
	addUplinkGuardFlag(cmd, &uplinkGuard)
	addStateDirFlag(cmd, &stateDir)
	return cmd
}

// interception is what intercept show prints.
type interception struct {
	*fence.Report
	// Namespaces are the paths of the network namespaces that the proxy has entered.
	Namespaces []string `json:"namespaces"`
}

func (i interception) print(w io.Writer) {
	i.Print(w)
	fmt.Fprintf(w, "\n%s entered\n", report.Count(len(i.Namespaces), "network namespace"))
	for _, path := range i.Namespaces {
		fmt.Fprintf(w, "  %s\n", report.EscapeLine(path))
	}
}

func newInterceptShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show",
		Short: "Show the fence as the kernel has it, and list the network namespaces that the proxy has entered",
		Long: `Shows what the kernel holds, whichever iptables or nft is installed, with the packets that
each rule has matched since it was written. Exits 1 if the fence is absent or was changed.`,
		Example: `  imds-proxy intercept show
  kubectl -n kube-system exec ds/imds-proxy -- imds-proxy intercept show -o json`,
		Args: cobra.NoArgs,
	}
	var netnsDirs []string
	addNetnsDirFlag(cmd, &netnsDirs)
	out := cli.AddOutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		found, err := fence.Inspect()
		if err != nil {
			return err
		}
		entered, inspectErr := podnet.Inspect(netnsDirs)
		shown := interception{found, append([]string{}, entered...)}
		if err := out.Print(cmd, shown, shown.print); err != nil {
			return err
		}
		switch {
		case !found.Installed && found.Uplink == nil:
			return errors.New("no rules are installed, so nothing keeps pods from the real metadata service; run serve or 'imds-proxy intercept install'")
		case !found.Installed:
			return errors.New("the nftables table is not installed, only the uplink guard; 'imds-proxy status' says why if a proxy runs")
		case !found.Intact(), found.Uplink != nil && len(found.Uplink.Faults) > 0:
			return errors.New("the rules were changed; a running proxy repairs them, and so does 'imds-proxy intercept install'")
		}
		return inspectErr
	}
	return cmd
}

func newInterceptRemoveCommand() *cobra.Command {
	var stateDir upgrade.Dir
	var netnsDirs []string
	cmd := &cobra.Command{
		Use:   "remove",
		Short: "Remove the fence and the rules in pods, so that pods reach the real metadata service again",
		Long: `Removes the fence from the node, and the rules from every pod. A running proxy is told
to stop repairing them; restart it to bring them back.`,
		Example: "  imds-proxy intercept remove",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			found, err := removeRules(cmd.Context(), stateDir, netnsDirs)
			if err != nil {
				return err
			}
			outcome := "Removed. Nothing of imds-proxy keeps pods from the real metadata service now."
			if !found {
				outcome = "No rules were installed."
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), outcome)
			return err
		},
	}
	addStateDirFlag(cmd, &stateDir)
	addNetnsDirFlag(cmd, &netnsDirs)
	return cmd
}

// removeRules cleans the node and its pods without failing a request, and reports
// whether there was anything to remove.
func removeRules(ctx context.Context, stateDir upgrade.Dir, netnsDirs []string) (found bool, _ error) {
	if err := daemon.Retire(ctx, stateDir); err != nil {
		return false, fmt.Errorf("nothing was removed, since a running proxy would put it back: %w", err)
	}
	if !stateDir.InUse(ctx) && fence.IsBeingRepaired() {
		return false, errors.New("nothing was removed: a running proxy would put the rules back; stop it, or pass its --state-dir")
	}
	// Rules that cannot be read count as found, since they must still be removed.
	before, err := fence.Inspect()
	entered, inspectErr := podnet.Inspect(netnsDirs)
	found = err != nil || before.Installed || before.Uplink != nil || inspectErr != nil || len(entered) > 0

	// The fence is removed first. Otherwise it would drop the connections that the pods' rules no
	// longer send to the proxy.
	if err := fence.Remove(); err != nil || !found {
		return found, err
	}
	_ = podnet.Unroute(netnsDirs) // Clean meets the same errors, and reports them
	time.Sleep(cleanDelay)
	if err := podnet.Clean(netnsDirs); err != nil {
		return true, fmt.Errorf("the fence is gone, but some pods were not cleaned, and are refused at the metadata address until they are recreated: %w", err)
	}
	return true, nil
}
