package policy

import (
	"cmp"
	"errors"
	"regexp"
	"strings"

	"github.com/imds-proxy/imds-proxy/providers"
)

// annotationGCPServiceAccount is the annotation of Workload Identity Federation for GKE.
const annotationGCPServiceAccount = "iam.gke.io/gcp-service-account"

// directSubject names the identity of via: direct, which is the pod's own service account.
const directSubject = "system:serviceaccount:" + varNamespace + ":" + varServiceAccount

var gcpSpec = cloudSpec{
	section:      section{string(providers.GCP), []string{"serviceAccount", "via"}},
	example:      "gcp: {serviceAccount: EMAIL%s}",
	exchangeVias: []providers.Via{providers.ViaImpersonation, providers.ViaDirect},
	annotations: []annotation{
		{sources: GKE, on: onServiceAccount, key: annotationGCPServiceAccount, read: readGCPServiceAccount},
	},
	annotationPrefixes: []string{"iam.gke.io"},
	tokenVariables:     []string{"GOOGLE_APPLICATION_CREDENTIALS"},
	normalizePattern:   normalizeGCPPattern,
}

// GCP is a rule's identity on Google.
type GCP struct {
	// ServiceAccount is the email of the account to impersonate. It may be a template.
	ServiceAccount string        `json:"serviceAccount,omitempty" yaml:"serviceAccount,omitempty"`
	Via            providers.Via `json:"via,omitempty" yaml:"via,omitempty"`
}

type gcpCloud struct{}

func (gcpCloud) spec() *cloudSpec { return &gcpSpec }

func (gcpCloud) parse(r *fileReader, gcp field, rule *Rule) {
	before := len(r.problems)
	f := r.fields(gcp, gcpSpec.section)
	via := r.text(f["via"], oneOf(gcpSpec.exchangeVias...))
	keysValid := len(r.problems) == before
	rule.GCP = &GCP{
		ServiceAccount: r.text(f["serviceAccount"], inLowerCase(templated(normalizeEmail))),
		Via:            cmp.Or(providers.Via(via), providers.ViaImpersonation),
	}
	if rule.GCP.Via == providers.ViaDirect {
		r.refuseKeys(f, "via: direct, where the pod's own service account is the identity", "serviceAccount")
	} else if keysValid && !f["serviceAccount"].isSet() {
		r.add(gcp.line, "gcp names no serviceAccount; add its email, or via: direct")
	}
}

func (gcpCloud) identities(rule *Rule) []Identity {
	switch {
	case rule.GCP == nil:
		return nil
	case rule.GCP.Via == providers.ViaDirect && len(rule.Match.CIDRs) == 0:
		return []Identity{{providers.ViaDirect, directSubject}}
	}
	return []Identity{{rule.GCP.Via, rule.GCP.ServiceAccount}}
}

func (g gcpCloud) grant(c *candidate, _ *Policy, rule *Rule, pod *Pod, _ Env) *providers.Refusal {
	email := fillFor(rule.GCP.ServiceAccount, pod)
	c.grant.GCP = &providers.GCPIdentity{Via: rule.GCP.Via, ServiceAccount: email}
	c.identities = []Identity{{rule.GCP.Via, fillFor(g.identities(rule)[0].Name, pod)}}
	return nil
}

func (gcpCloud) review(*problemList, *Rule) {}

func readGCPServiceAccount(c *candidate, pod *Pod, _ Env) *providers.Refusal {
	email, refusal := readAnnotation("service account", pod.ServiceAccountAnnotations, annotationGCPServiceAccount, inLowerCase(normalizeEmail))
	if refusal == nil {
		c.grant.GCP = &providers.GCPIdentity{Via: providers.ViaImpersonation, ServiceAccount: email}
		c.identities = []Identity{{providers.ViaImpersonation, email}}
	}
	return refusal
}

var (
	// Google also knows an account by a number. Numbers are refused, since mayClaim could not
	// match them.
	emailSyntax        = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*@([a-z0-9-]+\.)+gserviceaccount\.com$`)
	emailPatternSyntax = regexp.MustCompile(`^[a-z0-9*-]+(@[a-z0-9*.-]+)?$`)
)

// inLowerCase puts a text in lower case, except for its variables, since Google ignores an
// email's case.
func inLowerCase(normalize normalizer) normalizer {
	return func(text string) (string, error) {
		return normalize(strings.ReplaceAll(strings.ToLower(text), strings.ToLower(varServiceAccount), varServiceAccount))
	}
}

func normalizeEmail(text string) (string, error) {
	if len(text) > 254 || !emailSyntax.MatchString(text) {
		return "", errors.New("is not a service account's email, such as NAME@PROJECT.iam.gserviceaccount.com, where NAME has only letters, digits and hyphens")
	}
	return text, nil
}

func normalizeGCPPattern(text string) (string, error) {
	if strings.EqualFold(text, string(providers.ViaDirect)) || text == directSubject {
		return directSubject, nil
	}
	return inLowerCase(templated(func(pattern string) (string, error) {
		switch {
		case !strings.Contains(pattern, "*"):
			return normalizeEmail(pattern)
		case len(pattern) > 254 || !emailPatternSyntax.MatchString(pattern):
			return "", errors.New("is neither direct nor a pattern of emails, such as *@PROJECT.iam.gserviceaccount.com")
		}
		return wildcardRun.ReplaceAllString(pattern, "*"), nil
	}))(text)
}
