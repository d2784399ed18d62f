package main

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/cmd/internal/cli"
	"github.com/imds-proxy/imds-proxy/cmd/internal/fleet"
)

// answerTimeout leaves a busy node time for doctor's five seconds.
const answerTimeout = 15 * time.Second

// result is a report that may be of a failure.
type result interface {
	Print(io.Writer)
	Err() error
}

// asker holds the flags of a command that goes to the nodes.
type asker struct {
	kubectl *genericclioptions.ConfigFlags
	cfg     fleet.Config
	out     *cli.Output
}

func newAsker(cmd *cobra.Command, kubectl *genericclioptions.ConfigFlags, timeout time.Duration) *asker {
	a := &asker{kubectl: kubectl, cfg: fleet.Config{Parallel: 32}, out: cli.AddOutputFlag(cmd)}
	cli.AddProxyNamespaceFlag(cmd, &a.cfg.ProxyNamespace)
	cmd.Flags().DurationVar(&a.cfg.Timeout, "timeout", timeout, "how long one node may take")
	if cmd.ValidArgsFunction == nil {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	return a
}

// ask prints what a question returns, even if that is a failure.
func (a *asker) ask(cmd *cobra.Command, question func(context.Context, fleet.Config) (result, error)) (err error) {
	if a.cfg.Parallel < 1 || a.cfg.Timeout <= 0 {
		return errors.New("--parallel and --timeout must be above zero")
	}
	if a.cfg.REST, err = a.kubectl.ToRESTConfig(); err != nil {
		return err
	}
	progress := cli.NewProgress(cmd.ErrOrStderr())
	a.cfg.Progress = progress.Show
	answer, err := question(cmd.Context(), a.cfg)
	progress.Clear()
	if err != nil {
		return err
	}
	return errors.Join(a.out.Print(cmd, answer, answer.Print), answer.Err())
}

// askNodes makes cmd put a question to all nodes, or to those that its flags choose.
func askNodes(cmd *cobra.Command, kubectl *genericclioptions.ConfigFlags, timeout time.Duration,
	question func(ctx context.Context, f *fleet.Fleet, args []string) (result, error),
) *cobra.Command {
	a := newAsker(cmd, kubectl, timeout)
	cmd.Flags().StringVarP(&a.cfg.Selector, "selector", "l", "", "only the nodes with these `LABELS`")
	cmd.Flags().StringSliceVar(&a.cfg.Names, "node", nil, "only the node of this `NAME`; repeatable")
	cmd.Flags().IntVar(&a.cfg.Parallel, "parallel", a.cfg.Parallel, "nodes to ask at once")
	_ = cmd.RegisterFlagCompletionFunc("node", completeNames(kubectl, "nodes", false)) // the flag exists
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.ask(cmd, func(ctx context.Context, cfg fleet.Config) (result, error) {
			f, err := fleet.Open(ctx, cfg)
			if err != nil {
				return nil, err
			}
			return question(ctx, f, args)
		})
	}
	return cmd
}

// namespaceOf is the one that kubectl would use.
func namespaceOf(kubectl *genericclioptions.ConfigFlags) (string, error) {
	namespace, _, err := kubectl.ToRawKubeConfigLoader().Namespace()
	return namespace, err
}
