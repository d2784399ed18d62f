package cli

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// ChoiceFlag adds a flag that takes one of a few words. The first is its default.
func ChoiceFlag(cmd *cobra.Command, target *string, name, shorthand, usage string, choices ...string) {
	*target = choices[0]
	cmd.Flags().VarP(&choiceValue{target, choices}, name, shorthand, usage+": "+strings.Join(choices, ", "))
	// This fails only for a flag that is missing or already has a completion.
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
}

type choiceValue struct {
	target  *string
	choices []string
}

func (v *choiceValue) Type() string   { return "string" }
func (v *choiceValue) String() string { return *v.target }

func (v *choiceValue) Set(value string) error {
	value = strings.ToLower(value)
	if !slices.Contains(v.choices, value) {
		return fmt.Errorf("use one of %s", strings.Join(v.choices, ", "))
	}
	*v.target = value
	return nil
}

// ExplainFlagError adds the flag that was probably meant, or where to find help.
func ExplainFlagError(cmd *cobra.Command, err error) error {
	if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
		var names []string
		cmd.Flags().VisitAll(func(f *pflag.Flag) { names = append(names, f.Name) })
		if meant := Nearest(unknown.GetSpecifiedName(), names); meant != "" {
			return fmt.Errorf("%w; did you mean --%s?", err, meant)
		}
	}
	return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
}

// Nearest returns the candidate for which word is probably a typo, or "".
func Nearest(word string, candidates []string) (best string) {
	limit := 3
	for _, candidate := range candidates {
		if distance := levenshtein.ComputeDistance(word, candidate); distance < limit {
			best, limit = candidate, distance
		}
	}
	return best
}

// AddProxyNamespaceFlag adds the flag that says where the chart is installed.
func AddProxyNamespaceFlag(cmd *cobra.Command, target *string) {
	cmd.Flags().StringVar(target, "proxy-namespace", "", "`NAMESPACE` of the proxy (default: kube-system, or the only one that has it)")
}
