package main

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

// completionTimeout keeps the shell from hanging if the cluster does not answer.
const completionTimeout = 5 * time.Second

func completeKubectlFlags(root *cobra.Command, kubectl *genericclioptions.ConfigFlags) {
	// Registering fails only if the flag is missing or already has a completion.
	_ = root.RegisterFlagCompletionFunc("namespace", completeNames(kubectl, "namespaces", false))
	_ = root.RegisterFlagCompletionFunc("context", func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		config, err := kubectl.ToRawKubeConfigLoader().RawConfig()
		return completions(slices.Sorted(maps.Keys(config.Contexts)), typed, err)
	})
}

// completeNames offers the names of a core resource, such as "pods".
func completeNames(kubectl *genericclioptions.ConfigFlags, resource string, namespaced bool) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		names, err := listNames(cmd.Context(), kubectl, resource, namespaced)
		return completions(names, typed, err)
	}
}

func completions(names []string, typed string, err error) ([]string, cobra.ShellCompDirective) {
	if err != nil {
		return nil, cobra.ShellCompDirectiveError
	}
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, typed) }), cobra.ShellCompDirectiveNoFileComp
}

func listNames(ctx context.Context, kubectl *genericclioptions.ConfigFlags, resource string, namespaced bool) (names []string, err error) {
	var f fleet
	if err := f.connect(kubectl); err != nil {
		return nil, err
	}
	if namespaced {
		resource = "namespaces/" + f.namespace + "/" + resource
	}
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	objects, err := kube.List[kube.Object](ctx, f.client, "/api/v1/"+resource, nil)
	for _, object := range objects {
		names = append(names, object.Metadata.Name)
	}
	return names, err
}
