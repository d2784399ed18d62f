package loadtest

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/imds-proxy/imds-proxy/loadtest/internal/load"
)

func newLoadCommand() *cobra.Command {
	var options load.Options
	var output string
	cmd := &cobra.Command{
		Use:   "load [SCENARIO...]",
		Short: "Measure imds-proxy beside bare net/http and nginx",
		Long: `Measures the real imds-proxy, with Kubernetes callers. Where speed is compared,
bare net/http and nginx (if installed) take turns with it. They return the same
bytes from the node, behind DNAT, which is how kube2iam is reached. Every reply
is checked. The exit code is 1 after a wrong reply, but not for a missed aim.

With no scenario, all run, which takes about nine minutes:

` + describeScenarios(),
		Example: `  imds-lab load
  imds-lab load wrk exchange --rounds 31
  imds-lab load upstream --session 1h
  imds-lab load -o json > figures.json`,
		ValidArgs: load.Names(),
		RunE: func(cmd *cobra.Command, names []string) error {
			scenarios, err := load.Select(names)
			if err := errors.Join(err, checkLoadFlags(options, output)); err != nil {
				return err
			}
			return inLab(func() error {
				report := load.Run(scenarios, options, cmd.ErrOrStderr())
				if output == "json" {
					encoder := json.NewEncoder(cmd.OutOrStdout())
					encoder.SetIndent("", "  ")
					return errors.Join(encoder.Encode(report), report.Err())
				}
				fmt.Fprintln(cmd.ErrOrStderr())
				return errors.Join(report.WriteTable(cmd.OutOrStdout()), report.Err())
			})
		},
	}
	flags := cmd.Flags()
	flags.IntVar(&options.Rounds, "rounds", 9, "how many turns each server gets")
	flags.DurationVar(&options.Duration, "duration", 400*time.Millisecond, "the length of a turn")
	flags.IntVar(&options.Pods, "pods", 110, "pods on the node; start, new-pod, growth and commands also try ten times as many")
	flags.IntVar(&options.Connections, "connections", 32, "connections at once")
	flags.IntVar(&options.Rate, "rate", 5000, "requests a second, in latency and upstream")
	flags.DurationVar(&options.Session, "session", 20*time.Second, "the credentials' lifetime in upstream, which stands for an hour")
	flags.DurationVar(&options.Idle, "idle", 15*time.Second, "how long idle watches the proxy")
	flags.Uint64Var(&options.Seed, "seed", 1, "chooses the policy and the pods of commands")
	flags.StringVarP(&output, "output", "o", "text", "text or json")
	return cmd
}

func describeScenarios() string {
	var lines []string
	for _, s := range load.Scenarios() {
		lines = append(lines, fmt.Sprintf("  %-16s %s", s.Name, s.About))
	}
	return strings.Join(lines, "\n")
}

// checkLoadFlags keeps every run bounded.
func checkLoadFlags(o load.Options, output string) error {
	var badOutput error
	if output != "text" && output != "json" {
		badOutput = fmt.Errorf("--output is %q: choose text or json", output)
	}
	return errors.Join(badOutput,
		within("--rounds", o.Rounds, 1, 100),
		within("--duration", o.Duration, 10*time.Millisecond, time.Minute),
		within("--pods", o.Pods, 10, 250),
		within("--connections", o.Connections, 1, 110),
		within("--rate", o.Rate, 1, 100_000),
		within("--session", o.Session, 5*time.Second, time.Hour),
		within("--idle", o.Idle, 100*time.Millisecond, time.Hour),
	)
}

func within[T cmp.Ordered](flag string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s is %v: it must be from %v to %v", flag, value, least, most)
	}
	return nil
}

func newLoadHelperCommand() *cobra.Command {
	return &cobra.Command{
		Use:    load.HelperCommand,
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return load.RunHelper(args[0], cmd.InOrStdin(), cmd.OutOrStdout())
		},
	}
}
