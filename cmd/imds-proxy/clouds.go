package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/relay"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// auto is the value of --provider that leaves the choice to the program.
const auto = "auto"

// cloud is a cloud with its part of the command line.
type cloud struct {
	providers.Cloud

	addServeFlags func(*pflag.FlagSet, *providers.Config)
	// doctorFlags names the flags of serve that doctor takes too.
	doctorFlags []string

	addSidecarFlags func(*pflag.FlagSet, *providers.Config)
	// identityFlags names the sidecar's flags that describe an identity. The first is required.
	identityFlags []string
	// credentialFlags names the sidecar's flags of files that can replace --token-file.
	credentialFlags []string
	// grant adds the identity of the sidecar's flags to a rule. fromFile is set if the
	// credentials come from a file, and not from the metadata service.
	grant func(rule *policy.Rule, fromFile bool)
	// checkSidecar, if set, reports a setting that the rule's identities need and lack.
	checkSidecar func(policy.Rule, providers.Config) error
	// variables returns the lines NAME=VALUE that point the cloud's SDKs at a sidecar.
	variables func(origin string, settings providers.Config) ([]string, error)
}

// allClouds lists the clouds that have identities. Each has a file in this package.
func allClouds() []cloud { return []cloud{awsCloud(), azureCloud(), gcpCloud()} }

func allProviders() (all providers.Clouds) {
	for _, cloud := range allClouds() {
		all = append(all, cloud.Cloud)
	}
	return all
}

func cloudNames(clouds providers.Clouds) (names []string) {
	for _, cloud := range clouds {
		names = append(names, string(cloud.Name))
	}
	return names
}

// homeChoices lists the values of serve's --provider.
func homeChoices() []string {
	return slices.Concat([]string{auto}, cloudNames(homeClouds(auto)), []string{string(providers.None)})
}

// homeClouds lists the clouds that the node may be in, given --provider. Auto never
// picks none, because an outage of the metadata service would look the same.
func homeClouds(provider string) providers.Clouds {
	if provider == string(providers.None) {
		return providers.Clouds{relay.Cloud()}
	}
	return slices.DeleteFunc(allProviders(), func(c providers.Cloud) bool {
		return c.FederatedOnly != "" || (provider != auto && provider != string(c.Name))
	})
}

// federatedClouds returns the clouds that --federate lists.
func federatedClouds(names []string) (federated providers.Clouds, _ error) {
	all := allProviders()
	for _, text := range names {
		switch name := providers.CloudName(strings.ToLower(strings.TrimSpace(text))); {
		case name == "" || name == providers.None || federated.Named(name).Name != "":
		case all.Named(name).Name == "":
			return nil, fmt.Errorf("%q is no cloud of this program's; use a list of %s", name, strings.Join(cloudNames(all), ", "))
		default:
			federated = append(federated, all.Named(name))
		}
	}
	return federated, nil
}
