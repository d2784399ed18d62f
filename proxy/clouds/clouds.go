// Package clouds holds what the commands know of each cloud: its flags, how its
// machines are recognised, a sidecar's variables, and doctor's advice. To add a
// cloud, write its file and give it a place in All.
package clouds

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// All returns the clouds that have identities.
func All() []Cloud { return []Cloud{aws(), azure(), gcp()} }

// Cloud is what the commands know of one cloud.
type Cloud struct {
	Name providers.CloudName
	// FederatedOnly, if set, is what the cloud calls its machines, on which the
	// proxy cannot run.
	FederatedOnly string
	// signs are what the cloud writes into its machines' firmware tables.
	signs []sign

	// ServeFlags adds the cloud's flags to serve.
	ServeFlags func(*pflag.FlagSet, *providers.Config)
	// SidecarFlags adds them to sidecar.
	SidecarFlags func(*pflag.FlagSet, *providers.Config) Sidecar
	// Audiences are those of the service account tokens which are minted for the cloud.
	Audiences func(providers.Config) []string
	// AudienceFlag, if set, is the flag that they depend on, which doctor takes too.
	AudienceFlag string

	Advice Advice
}

// Advice is what doctor says of a cloud.
type Advice struct {
	// Service names what issues credentials, and Fix says how to reach it.
	Service, Fix string
	// EndpointFlag, if set, is the flag of its URL, which doctor takes too.
	EndpointFlag string
	// WithoutService, if set, says what works without it on the cloud's own nodes.
	WithoutService string
	// HopLimit is set if the metadata service has one.
	HopLimit bool
	// Algorithms, if any, are all that may sign the tokens which the service is shown.
	Algorithms []string
	// TakesUploadedKeys is set if it can trust an issuer that is not published.
	TakesUploadedKeys bool
}

// Sidecar is one cloud's part of the sidecar's command line. Its functions read
// the flags, and so are called once those are parsed.
type Sidecar struct {
	Cloud providers.CloudName
	// IdentityFlags name the flags that describe an identity. The first gives one.
	IdentityFlags []string
	// ProofFlags name the flags of the files that can stand in for --token-file.
	ProofFlags []string
	// Grant puts the flags' identity into a rule. It is exchanged if a file proves
	// it, rather than the metadata service.
	Grant func(rule *policy.Rule, exchanged bool)
	// Complete, if set, fills in the settings that have no flag.
	Complete func()
	// Check says what else a rule's identities need.
	Check func(rule policy.Rule) error
	// Variables point the cloud's SDKs at a sidecar, as NAME=VALUE.
	Variables func(origin string) ([]string, error)
}

// Named returns what is known of a cloud, which may be nothing.
func Named(name providers.CloudName) Cloud {
	for _, c := range All() {
		if c.Name == name {
			return c
		}
	}
	return Cloud{Name: name}
}

// Audiences lists those that are minted for the served clouds.
func Audiences(settings providers.Config, served ...providers.Cloud) (audiences []string) {
	for _, cloud := range served {
		of := Named(cloud.Name).Audiences
		if of == nil {
			continue
		}
		for _, audience := range of(settings) {
			if !slices.Contains(audiences, audience) {
				audiences = append(audiences, audience)
			}
		}
	}
	return audiences
}

// Names lists the clouds of All.
func Names() (names []string) {
	for _, c := range All() {
		names = append(names, string(c.Name))
	}
	return names
}

// The values of --provider that are no cloud of All.
const (
	Auto = "auto"
	None = string(providers.None)
)

// HomeChoices lists the values of --provider.
func HomeChoices() []string {
	homes := slices.DeleteFunc(Names(), func(name string) bool { return Named(providers.CloudName(name)).FederatedOnly != "" })
	return slices.Concat([]string{Auto}, homes, []string{None})
}

// Homes picks, among the clouds that are built in, those that --provider allows.
// Auto never guesses None: an outage of the metadata service would look the same.
func Homes(built []providers.Cloud, provider string) []providers.Cloud {
	return slices.DeleteFunc(slices.Clone(built), func(c providers.Cloud) bool {
		if provider == Auto {
			return c.Name == providers.None || Named(c.Name).FederatedOnly != ""
		}
		return string(c.Name) != provider
	})
}

// Federated picks those that --federate lists.
func Federated(built []providers.Cloud, names []string) (picked []providers.Cloud, _ error) {
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		named := func(c providers.Cloud) bool { return string(c.Name) == name }
		switch index := slices.IndexFunc(built, named); {
		case name == "" || name == None || slices.ContainsFunc(picked, named):
		case index < 0:
			return nil, fmt.Errorf("%q is no cloud of this program's; use a list of %s", name, strings.Join(Names(), ", "))
		default:
			picked = append(picked, built[index])
		}
	}
	return picked, nil
}
