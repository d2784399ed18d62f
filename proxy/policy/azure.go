package policy

import (
	"cmp"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// The annotations of Azure Workload Identity, and their source.
const (
	annotationClientID  = "azure.workload.identity/client-id"
	annotationTenantID  = "azure.workload.identity/tenant-id"
	annotationSkipAzure = "azure.workload.identity/skip-containers"

	WorkloadIdentity Sources = 1 << 1
)

var azureSpec = cloudSpec{
	section:      section{string(providers.Azure), []string{"clientId", "via", "objectId", "resourceId", "tenantId", "resources"}},
	example:      "azure: [{clientId: CLIENT_ID%s}]",
	exchangeVias: []providers.Via{providers.ViaFederated},
	annotations: []annotation{
		{sources: map[Sources]string{WorkloadIdentity: "workload-identity"}, on: onServiceAccount, key: annotationClientID, skip: annotationSkipAzure, read: readClientID},
		{sources: map[Sources]string{AADPodIdentity: "aad-pod-identity"}, on: inLabels, key: LabelBinding, homeOnly: true, read: readBindings},
	},
	annotationPrefixes: []string{"azure.workload.identity"},
	tokenVariables:     []string{"AZURE_FEDERATED_TOKEN_FILE"},
	normalizePattern:   normalizeClientIDPattern,
	pathSyntax:         regexp.MustCompile(`(?i)^/metadata(/|$)`),
	pathHint:           "/metadata on Azure",
}

// Azure is one of a rule's identities on Azure.
type Azure struct {
	ClientID   string        `json:"clientId,omitempty" yaml:"clientId,omitempty"`
	Via        providers.Via `json:"via,omitempty" yaml:"via,omitempty"`
	ObjectID   string        `json:"objectId,omitempty" yaml:"objectId,omitempty"`
	ResourceID string        `json:"resourceId,omitempty" yaml:"resourceId,omitempty"`
	TenantID   string        `json:"tenantId,omitempty" yaml:"tenantId,omitempty"`
	Resources  []string      `json:"resources,omitempty" yaml:"resources,omitempty"`
}

func (a Azure) identity() providers.AzureIdentity {
	return providers.AzureIdentity{
		Via: a.Via, ClientID: a.ClientID, ObjectID: a.ObjectID,
		ResourceID: a.ResourceID, TenantID: a.TenantID, Resources: a.Resources,
	}
}

type azureCloud struct{}

func (azureCloud) spec() *cloudSpec { return &azureSpec }

func (azureCloud) parse(r *fileReader, azure field, rule *Rule) {
	list := items(azure)
	if len(list) == 0 {
		r.addEmpty(azure)
	}
	lines := map[string]int{}
	for _, item := range list {
		identity := r.parseAzureIdentity(item)
		rule.Azure = append(rule.Azure, identity)
		// A request selects by any of the ids, so each must lead to one identity.
		ids := []string{identity.ClientID, identity.ObjectID, identity.ResourceID}
		if identity.Via == providers.ViaNode {
			ids = []string{"via: node"}
		}
		for _, id := range ids {
			if first, repeated := lines[id]; repeated && id != "" {
				r.add(item.line, "azure already has %s on line %d; keep one entry", id, first)
			}
		}
		for _, id := range ids {
			lines[id] = item.line
		}
	}
}

func (r *fileReader) parseAzureIdentity(item field) Azure {
	before := len(r.problems)
	f := r.fields(item, azureSpec.section)
	via := r.text(f["via"], oneOf(providers.ViaManagedIdentity, providers.ViaFederated, providers.ViaNode))
	keysValid := len(r.problems) == before
	identity := Azure{
		ClientID:   r.text(f["clientId"], normalizeGUID),
		Via:        cmp.Or(providers.Via(via), providers.ViaManagedIdentity),
		ObjectID:   r.text(f["objectId"], normalizeGUID),
		ResourceID: r.text(f["resourceId"], normalizeResourceID),
		TenantID:   r.text(f["tenantId"], normalizeTenant),
		Resources:  r.list(f["resources"], normalizeResource),
	}
	if identity.Via == providers.ViaNode {
		r.refuseKeys(f, "via: node, where the request selects the identity", "clientId", "objectId", "resourceId", "tenantId")
	} else if keysValid && !f["clientId"].isSet() {
		r.add(item.line, "this Azure identity has no clientId; add it, or via: node")
	}
	return identity
}

func (azureCloud) identities(rule *Rule) []Identity {
	var identities []Identity
	for _, a := range rule.Azure {
		identities = append(identities, Identity{a.Via, a.ClientID})
	}
	return identities
}

func (azureCloud) grant(c *candidate, p *Policy, rule *Rule, _ *Pod, _ Env) *providers.Refusal {
	for _, a := range rule.Azure {
		c.addAzure(a.identity())
		if a.Via == providers.ViaNode {
			c.grant.AzureReserved = p.reservedAzureIdentities(rule)
		}
	}
	return nil
}

func (c *candidate) addAzure(identity providers.AzureIdentity) {
	c.grant.Azure = append(c.grant.Azure, identity)
	c.identities = append(c.identities, Identity{identity.Via, identity.ClientID})
}

// reservedAzureIdentities lists the Azure identities that other rules or any mayClaim name, and
// own does not.
func (p *Policy) reservedAzureIdentities(own *Rule) []providers.AzureIdentity {
	var reserved []providers.AzureIdentity
	reserve := func(identity Azure) {
		shared := slices.ContainsFunc(own.Azure, func(a Azure) bool { return a.ClientID == identity.ClientID })
		if identity.Via != providers.ViaNode && identity.ClientID != "*" && !shared {
			reserved = append(reserved, identity.identity())
		}
	}
	reserveAll := func(rule *Rule, trusted bool) {
		for _, identity := range rule.Azure {
			if !trusted {
				identity = Azure{ClientID: identity.ClientID} // no cap vouches for its other ids
			}
			reserve(identity)
		}
		for _, clientID := range rule.MayClaim[string(providers.Azure)] {
			reserve(Azure{ClientID: clientID})
		}
	}
	for _, rule := range p.rules {
		reserveAll(rule, true)
		// Of an included file only client ids inside the cap count, or a team could
		// take the node's identity from its users. Without * those are listed already.
		if slices.Contains(rule.MayClaim[string(providers.Azure)], "*") {
			for _, inner := range rule.includedRules() {
				reserveAll(inner, false)
			}
		}
	}
	return reserved
}

func (azureCloud) review(r *fileReader, rule *Rule) {
	r.warnOfCredentialPaths(rule, "/metadata/identity")
}

func readClientID(c *candidate, pod *Pod, _ Env) *providers.Refusal {
	annotations := pod.ServiceAccountAnnotations
	identity := providers.AzureIdentity{Via: providers.ViaFederated}
	var refusal *providers.Refusal
	if identity.ClientID, refusal = readAnnotation("service account", annotations, annotationClientID, normalizeGUID); refusal != nil {
		return refusal
	}
	if annotations[annotationTenantID] != "" {
		if identity.TenantID, refusal = readAnnotation("service account", annotations, annotationTenantID, normalizeTenant); refusal != nil {
			return refusal
		}
	}
	c.addAzure(identity)
	return nil
}

const guidPattern = `[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}`

var (
	guidSyntax       = regexp.MustCompile(`^` + guidPattern + `$`)
	domainSyntax     = regexp.MustCompile(`^([a-z0-9][a-z0-9-]*\.)+[a-z]+$`)
	resourceIDSyntax = regexp.MustCompile(`^/subscriptions/` + guidPattern + `/resourcegroups/([\w.()-]|[^[:ascii:]])+` +
		`/providers/microsoft\.managedidentity/userassignedidentities/[\w-]+$`)
)

func normalizeGUID(text string) (string, error) {
	guid := strings.ToLower(text)
	if strings.HasPrefix(guid, "{") && strings.HasSuffix(guid, "}") {
		guid = guid[1 : len(guid)-1]
	}
	if !guidSyntax.MatchString(guid) {
		return "", errors.New("is not a GUID such as 11111111-2222-3333-4444-555555555555")
	}
	return guid, nil
}

// normalizeClientIDPattern takes no partial wildcard, since client ids are random.
func normalizeClientIDPattern(text string) (string, error) {
	if text == "*" {
		return text, nil
	}
	return normalizeGUID(text)
}

func normalizeTenant(text string) (string, error) {
	if domain := strings.ToLower(text); len(domain) <= 253 && domainSyntax.MatchString(domain) {
		return domain, nil
	}
	return normalizeGUID(text)
}

func normalizeResourceID(text string) (string, error) {
	id := strings.ToLower(text)
	if len(id) > 1024 || strings.ContainsFunc(id, isInvisible) || !resourceIDSyntax.MatchString(id) {
		return "", errors.New("is not an identity's resource id, which looks like " +
			"/subscriptions/GUID/resourceGroups/GROUP/providers/Microsoft.ManagedIdentity/userAssignedIdentities/NAME")
	}
	return id, nil
}

func normalizeResource(text string) (string, error) {
	switch {
	case strings.HasSuffix(text, "/.default"):
		return "", errors.New("is a scope; remove /.default to name its resource")
	case len(text) > 2048 || strings.ContainsFunc(text, isInvisible) || strings.ContainsAny(text, "*,"):
		return "", errors.New("is not one resource such as https://vault.azure.net; there are no wildcards")
	}
	return text, nil
}
