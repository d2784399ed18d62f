package aws

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"github.com/aws/aws-sdk-go-v2/service/sts/types"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	maxSessionName = 64
	// ownSession names the sessions that belong to no pod and no rule.
	ownSession = "imds-proxy"
)

// session holds every input of a call to STS and nothing else, so callers
// share credentials exactly when their calls would be the same.
type session struct {
	Via        providers.Via
	Role       string
	ExternalID string
	// PolicyARNs are separated by newlines, which no ARN has.
	PolicyARNs string
	Tagged     bool

	// GivenName replaces the name that the fields below would make.
	GivenName      string
	Namespace      string
	ServiceAccount string
	// Pod and UID are set only when each pod has a session of its own.
	Pod, UID string
}

// sessionOf returns the session of a caller that was granted a role.
func sessionOf(access *providers.Access) session {
	id, caller := access.Grant.AWS, &access.Caller
	if id.Via == providers.ViaNode {
		return session{Via: providers.ViaNode}
	}
	s := session{
		Via:            cmp.Or(id.Via, providers.ViaAssumeRole),
		Role:           id.Role,
		ExternalID:     id.ExternalID,
		PolicyARNs:     strings.Join(id.PolicyARNs, "\n"),
		Tagged:         id.SessionTags,
		GivenName:      id.SessionName,
		Namespace:      caller.Namespace,
		ServiceAccount: caller.ServiceAccount,
	}
	switch {
	case caller.Namespace == "":
		s.GivenName = cmp.Or(id.SessionName, access.Grant.Rule, ownSession)
	case id.SessionPerPod:
		s.Pod, s.UID = caller.Pod, caller.UID
	}
	return s
}

// Names returns the session's identity, as refusals and the audit log show it.
func (s session) Names() (identity, resource string) { return cmp.Or(s.Role, nodeIdentity), "" }

// Identities returns only the session itself, because a request cannot choose any part of it.
func (s session) Identities() []session { return []session{s} }

func granted(access *providers.Access) (identities, prefetch []session) {
	if access.Grant.AWS != nil {
		prefetch = []session{sessionOf(access)}
	}
	return prefetch, prefetch
}

// name returns the session name, which CloudTrail shows. A name that STS would refuse is repaired,
// and ends in a hash of the original so that two different names stay different.
func (s session) name() string {
	name := cmp.Or(s.GivenName, s.Namespace+"@"+cmp.Or(s.Pod, s.ServiceAccount))
	if plainName(name) && len(name) >= 2 && len(name) <= maxSessionName {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	suffix := "-" + hex.EncodeToString(sum[:6])
	repaired := []byte(name[:min(len(name), maxSessionName-len(suffix))])
	for i, c := range repaired {
		if !plainName(string(rune(c))) {
			repaired[i] = '-'
		}
	}
	return string(repaired) + suffix
}

// hasTags is false for a static caller, which has no namespace or service account to tag.
func (s session) hasTags() bool { return s.Tagged && s.Namespace != "" }

// tags uses the keys of EKS Pod Identity, so that its IAM policies carry over.
// With a cluster ARN the tags are transitive, as on EKS. Without it they are not, so
// a pod that assumes a further role may still set those keys itself.
func (s session) tags(clusterARN string) (tags []types.Tag, transitive []string) {
	if !s.hasTags() {
		return nil, nil
	}
	_, clusterName, _ := strings.Cut(clusterARN, "/")
	for _, tag := range [][2]string{
		{"eks-cluster-arn", clusterARN},
		{"eks-cluster-name", clusterName},
		{"kubernetes-namespace", s.Namespace},
		{"kubernetes-service-account", s.ServiceAccount},
		{"kubernetes-pod-name", s.Pod},
		{"kubernetes-pod-uid", s.UID},
	} {
		if tag[1] == "" {
			continue
		}
		tags = append(tags, types.Tag{Key: new(tag[0]), Value: new(tag[1])})
		if clusterARN != "" {
			transitive = append(transitive, tag[0])
		}
	}
	return tags, transitive
}

func (s session) policies() []types.PolicyDescriptorType {
	var policies []types.PolicyDescriptorType
	for arn := range strings.FieldsSeq(s.PolicyARNs) {
		policies = append(policies, types.PolicyDescriptorType{Arn: new(arn)})
	}
	return policies
}
