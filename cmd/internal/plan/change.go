package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/broker"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

// identityChange is nil if a pod's identities, and the terms of their use, stay.
func identityChange(before, after *broker.Decision) *Change {
	change := &Change{
		Effect: Changes, Subject: Identity, Cloud: after.Cloud, Before: identitySide(before), After: identitySide(after),
		HasTokenFile: before.HasTokenFile || after.HasTokenFile,
	}
	// The first identity is the default, so their order matters.
	switch had, has := change.Before.Has, change.After.Has; {
	case slices.Equal(had, has):
		change.Before.Terms, change.After.Terms = differingTerms(before.Access.Grant, after.Access.Grant)
		if len(change.Before.Terms)+len(change.After.Terms) == 0 {
			return nil
		}
	case len(had) < len(has) && slices.Equal(had, has[:len(had)]):
		change.Effect = Gains
	case len(has) < len(had) && slices.Equal(has, had[:len(has)]):
		change.Effect = Loses
	}
	return change
}

func identitySide(v *broker.Decision) Side {
	return Side{
		Has: append([]string{}, v.Identities...), Rule: v.Access.Grant.Rule, Source: v.Source,
		Refusal: cmp.Or(v.Refusal, v.Access.Grant.NoIdentity),
	}
}

// differingTerms lists what only one of two grants says of its identities.
func differingTerms(before, after providers.Grant) (had, has []string) {
	if before, after = identitiesOf(before), identitiesOf(after); reflect.DeepEqual(before, after) {
		return nil, nil
	}
	had, has = differing(termsIn(before), termsIn(after))
	// An external id is left out of every report.
	if before.AWS != nil && after.AWS != nil && before.AWS.ExternalID != after.AWS.ExternalID {
		had, has = appendIf(had, before.AWS.ExternalID != "", "old external id"), appendIf(has, after.AWS.ExternalID != "", "new external id")
	}
	return had, has
}

func identitiesOf(grant providers.Grant) providers.Grant {
	grant.Rule, grant.NoIdentity, grant.Tokenless, grant.AllowGroups, grant.AllowPaths, grant.RelayPaths = "", nil, false, nil, nil, nil
	return grant
}

// termsIn reads the grant's JSON, so that no cloud's field can be overlooked.
func termsIn(grant providers.Grant) []string {
	data, _ := json.Marshal(grant) // strings and booleans cannot fail
	terms := flatten("", data)
	for _, reserved := range grant.AzureReserved {
		terms = append(terms, "excludes "+cmp.Or(reserved.ClientID, reserved.ObjectID, reserved.ResourceID))
	}
	return terms
}

// flatten turns JSON into lines such as aws.via="node".
func flatten(path string, value json.RawMessage) (lines []string) {
	var fields map[string]json.RawMessage
	var items []json.RawMessage
	switch {
	case json.Unmarshal(value, &fields) == nil:
		for name, field := range fields {
			lines = append(lines, flatten(path+"."+name, field)...)
		}
	case json.Unmarshal(value, &items) == nil && len(items) > 0 && items[0][0] == '{':
		for i, item := range items {
			lines = append(lines, flatten(fmt.Sprintf("%s[%d]", path, i), item)...)
		}
	default:
		return []string{path[1:] + "=" + string(value)}
	}
	slices.Sort(lines)
	return lines
}

// pathChange is nil if a pod may read what it may today.
func pathChange(before, after *broker.Decision) *Change {
	had, has := differing(pathsOf(before), pathsOf(after))
	change := &Change{
		Effect: Changes, Subject: Paths, Cloud: after.Cloud,
		Before: Side{Has: had, Rule: before.Access.Grant.Rule, Refusal: before.Refusal},
		After:  Side{Has: has, Rule: after.Access.Grant.Rule, Refusal: after.Refusal},
	}
	switch {
	case len(had)+len(has) == 0:
		return nil
	case len(had) == 0:
		change.Effect = Gains
	case len(has) == 0:
		change.Effect = Loses
	}
	return change
}

func pathsOf(v *broker.Decision) []string {
	grant := &v.Access.Grant
	paths := appendIf(nil, v.Refusal == nil, "metadata")
	for _, group := range grant.AllowGroups {
		paths = append(paths, string(group))
	}
	for _, prefix := range grant.RelayPaths {
		paths = append(paths, "relay of "+prefix)
	}
	return appendIf(append(paths, grant.AllowPaths...), grant.Tokenless, "tokenless credentials")
}

// nestingChange is nil if containers inside a pod are served as they are today.
func nestingChange(home providers.CloudName, before, after Side) *Change {
	change := &Change{Effect: Gains, Subject: NestedContainers, Cloud: home, Before: before, After: after}
	switch {
	case len(before.Has) == len(after.Has):
		return nil
	case len(after.Has) == 0:
		change.Effect = Loses
	}
	return change
}

func nestingSide(p *policy.Policy, caller policy.Caller) Side {
	rule, _ := p.RuleOf(caller)
	return Side{Has: appendIf([]string{}, rule.NestedContainers, string(NestedContainers)), Rule: rule.Name}
}

// differing returns what is only in the first list, and what only in the second.
func differing(a, b []string) (onlyA, onlyB []string) {
	without := func(list, others []string) []string {
		return slices.DeleteFunc(append([]string{}, list...), func(item string) bool { return slices.Contains(others, item) })
	}
	return without(a, b), without(b, a)
}

func appendIf(list []string, wanted bool, item string) []string {
	if wanted {
		return append(list, item)
	}
	return list
}
