package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/cmd/internal/fleet"
)

func newStatusCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	return askNodes(&cobra.Command{
		Use:   "status",
		Short: "Show every node's version, policy and problems",
		Long: `Status asks every node's proxy, and names the nodes that have none, that do not
answer, or whose version or policy differs. For one node it prints the whole report.
It exits 1 if a proxy does not answer.`,
		Example: `  kubectl imds-proxy status
  kubectl imds-proxy status --node ip-10-0-1-17.ec2.internal
  kubectl imds-proxy status -l karpenter.sh/nodepool=batch -o json`,
		Args: cobra.NoArgs,
	}, kubectl, answerTimeout, func(ctx context.Context, f *fleet.Fleet, _ []string) (result, error) { return f.Status(ctx) })
}

func newDoctorCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	return askNodes(&cobra.Command{
		Use:   "doctor",
		Short: "Check every node for what keeps pods from their identities",
		Long: `Doctor runs each node's checks, and prints like findings once, with their nodes.
It changes nothing, and exits 1 if a check fails or a proxy does not answer.`,
		Example: `  kubectl imds-proxy doctor
  kubectl imds-proxy doctor --context prod -o json`,
		Args: cobra.NoArgs,
	}, kubectl, answerTimeout, func(ctx context.Context, f *fleet.Fleet, _ []string) (result, error) { return f.Doctor(ctx) })
}

func newIdentitiesCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	return askNodes(&cobra.Command{
		Use:   "identities [IDENTITY]",
		Short: "List who holds which identity",
		Long: `Identities lists the running pods that the nodes have given an identity, in all
namespaces unless --namespace names one. IDENTITY is a role's ARN or name, a client
id, a Google service account, or "node". It exits 1 if a proxy does not answer.`,
		Example: `  kubectl imds-proxy identities
  kubectl imds-proxy identities payments-api
  kubectl imds-proxy identities node -n kube-system -o json`,
		Args: cobra.MaximumNArgs(1),
	}, kubectl, answerTimeout, func(ctx context.Context, f *fleet.Fleet, args []string) (result, error) {
		return f.Identities(ctx, strings.TrimSpace(strings.Join(args, "")), *kubectl.Namespace)
	})
}

func newExplainCommand(kubectl *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain [NAMESPACE/]POD",
		Short: "Say what a pod gets from the proxy, and why",
		Long: `Explain finds the pod's node, and asks the proxy there what the pod gets, by which
rule, what state its credentials are in, and what was refused of late.`,
		Example: `  kubectl imds-proxy explain api-0 -n payments
  kubectl imds-proxy explain payments/api-0 -o json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one pod, as POD or NAMESPACE/POD")
			}
			return nil
		},
		ValidArgsFunction: completeNames(kubectl, "pods", true),
	}
	a := newAsker(cmd, kubectl, answerTimeout)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return a.ask(cmd, func(ctx context.Context, cfg fleet.Config) (_ result, err error) {
			// 'kubectl get pods -o name' prints pod/NAME.
			namespace, name, qualified := strings.Cut(strings.TrimPrefix(strings.TrimSpace(args[0]), "pod/"), "/")
			if !qualified {
				name = namespace
				if namespace, err = namespaceOf(kubectl); err != nil {
					return nil, err
				}
			}
			return fleet.Explain(ctx, cfg, namespace, name)
		})
	}
	return cmd
}
