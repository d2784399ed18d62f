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
	_ = root.RegisterFlagCompletionFunc("context", func(_ *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
		config, _ := kubectl.ToRawKubeConfigLoader().RawConfig() // a broken file has no contexts to offer
		return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
	})
}

// completeNames offers the names of a core resource, such as "pods".
func completeNames(kubectl *genericclioptions.ConfigFlags, resource string, namespaced bool) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		var f fleet
		if err := f.connect(kubectl); err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		path := "/api/v1/" + resource
		if namespaced {
			path = "/api/v1/namespaces/" + f.namespace + "/" + resource
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), completionTimeout)
		defer cancel()
		objects, _ := kube.List[kube.Object](ctx, f.client, path, nil) // a shell has nowhere to show an error
		var names []string
		for _, object := range objects {
			if strings.HasPrefix(object.Metadata.Name, typed) {
				names = append(names, object.Metadata.Name)
			}
		}
		return names, cobra.ShellCompDirectiveNoFileComp
	}
}
