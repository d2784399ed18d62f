package doctor

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/golang-jwt/jwt/v5"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
	"github.com/imds-proxy/imds-proxy/proxy/report"
)

func checkAudience(n *node) finding {
	c, err := n.cluster()
	if err != nil {
		return notChecked("%v", err)
	}
	minted := n.audiences()
	if len(minted) == 0 {
		return passed("no token is minted for a cloud")
	}
	accepted, err := c.client.AcceptedAudiences(n.ctx, minted, c.anyPod())
	switch {
	case len(accepted) > 0:
		return failure("the API server accepts the audience %s, so a token that is minted for a cloud also opens the cluster", strings.Join(accepted, " and ")).
			WithEvidence("whoever holds such a token, this node or the cloud, can act as the pod's service account").
			WithFix("# Take it out of kube-apiserver's --api-audiences.",
				"# Or, on AWS, add another audience to the IAM OIDC provider and the roles' trust policies, and mint for that:",
				helmSet(`aws.tokenAudience="$AUDIENCE"`),
				"# Then take the old one out of the chart's serviceAccountTokens.audiences, or a node can still mint it.")
	case err != nil:
		return notChecked("%v", err)
	}
	return passed("the API server does not accept %s", strings.Join(minted, " or "))
}

// audiences lists the audiences for which the proxy mints tokens. If the home cloud is not
// known, it includes the audiences of every candidate.
func (n *node) audiences() []string {
	home := n.homeNode().Cloud
	candidates := slices.DeleteFunc(slices.Clone(n.Clouds), func(c providers.Cloud) bool { return home != "" && c.Name != home })
	return append(candidates, n.Federated...).Audiences(n.Provider)
}

const discoveryPath = "/.well-known/openid-configuration"

// A signer is the issuer and key that a fresh service account token names.
type signer struct{ issuer, keyID, algorithm string }

// checkIssuer checks the cluster's issuer as a cloud does, through its published files.
func checkIssuer(n *node) finding {
	s, err := n.freshSigner()
	if err != nil {
		return notChecked("%v", err)
	}
	// Without --federate the results are milder, because perhaps no pod exchanges a token.
	ifWrong, ifUnreachable := report.Warning, report.NotChecked
	if len(n.Federated) > 0 {
		ifUnreachable = report.Warning
	}
	// A cloud that takes an upload of the keys does not need the published files.
	uploadsOnly := len(n.Federated) > 0
	for _, cloud := range n.Federated {
		advice := cloud.Advice
		if !advice.TakesUploadedKeys {
			ifWrong, uploadsOnly = report.Failure, false
		}
		if advice.Algorithms != nil && !slices.Contains(advice.Algorithms, s.algorithm) {
			return warning("the cluster signs tokens with %s, and %s takes only %s", s.algorithm, advice.Service, strings.Join(advice.Algorithms, " and ")).
				WithFix("# Give kube-apiserver an RSA --service-account-signing-key-file: docs/anywhere.md#rotating-the-key")
		}
	}
	switch {
	case s.isPrivate() && uploadsOnly:
		return notChecked("the issuer %s is private, so the cloud must have an upload of the key %s", s.issuer, s.keyID)
	case s.isPrivate():
		return found(ifUnreachable, "the issuer %s is no public https URL, so no cloud can fetch its keys", s.issuer).
			WithFix("# Put a public --service-account-issuer first on kube-apiserver: docs/anywhere.md#publish-the-issuer")
	}
	republish := []string{
		"# Publish these files at the issuer's URL, and at kube-apiserver's --service-account-jwks-uri: docs/anywhere.md#publish-the-issuer",
		"kubectl get --raw " + discoveryPath + " > openid-configuration", "kubectl get --raw /openid/v1/jwks > jwks",
	}
	switch err := n.comparePublished(s); {
	case errors.Is(err, errUnreachable):
		return found(ifUnreachable, "%v", err).WithFix(republish...)
	case err != nil:
		return found(ifWrong, "%v", err).WithFix(republish...)
	}
	return passed("%s publishes the key %s, which signs the cluster's tokens", s.issuer, s.keyID)
}

// freshSigner returns the signer of a newly minted token, because the proxy's own token may be older
// than a change of issuer or key.
func (n *node) freshSigner() (signer, error) {
	c, err := n.cluster()
	if err != nil {
		return signer{}, err
	}
	audiences, pod := n.audiences(), c.anyPod()
	if len(audiences) == 0 || pod.Pod == "" {
		return signer{}, errors.New("there is no cloud to mint a token for, or no pod on this node to bind it to")
	}
	token, err := c.client.Token(n.ctx, pod, audiences[0], kube.ShortestToken)
	if _, refused := errors.AsType[*providers.Refusal](err); refused && len(n.Federated) == 0 {
		return signer{}, errors.New("no token may be minted, which only web identity and federation need")
	} else if err != nil {
		return signer{}, err
	}
	var claims jwt.RegisteredClaims
	parsed, _, err := jwt.NewParser().ParseUnverified(token, &claims)
	if err != nil {
		return signer{}, errors.New("the API server's token is no JSON Web Token") // err could quote the token
	}
	keyID, _ := parsed.Header["kid"].(string)
	return signer{claims.Issuer, keyID, parsed.Method.Alg()}, nil
}

func (s signer) isPrivate() bool {
	at, err := url.Parse(s.issuer)
	return err != nil || at.Scheme != "https" || strings.HasPrefix(at.Hostname()+".", "kubernetes.default.")
}

// errUnreachable marks a problem that perhaps only this node has.
var errUnreachable = errors.New("this node cannot fetch a file that the clouds need to fetch without credentials")

// comparePublished says why a cloud would refuse the signer's tokens, given the issuer's published files.
func (n *node) comparePublished(s signer) error {
	discoveryURL := strings.TrimSuffix(s.issuer, "/") + discoveryPath
	discovery, err := fetchPublished[struct {
		Issuer  string
		KeysURL string `json:"jwks_uri"`
	}](n, discoveryURL)
	switch {
	case err != nil:
		return err
	case discovery.Issuer != s.issuer:
		return fmt.Errorf("tokens have the issuer %q, but %s has %q", s.issuer, discoveryURL, discovery.Issuer)
	case !strings.HasPrefix(discovery.KeysURL, "https://"):
		return fmt.Errorf("the jwks_uri of %s is %q, which is no https URL", discoveryURL, discovery.KeysURL)
	}
	// Kubernetes derives a key's id from the key, so comparing the ids is enough.
	type key struct{ KID string }
	set, err := fetchPublished[struct{ Keys []key }](n, discovery.KeysURL)
	if err == nil && !slices.Contains(set.Keys, key{s.keyID}) {
		return fmt.Errorf("tokens are signed with the key %s, which %s lacks", s.keyID, discovery.KeysURL)
	}
	return err
}

func fetchPublished[T any](n *node, url string) (file T, _ error) {
	switch reply, err := n.get(url, true); {
	case err != nil:
		return file, fmt.Errorf("%w: %s: %w", errUnreachable, url, err)
	case reply.status == http.StatusNotFound:
		return file, fmt.Errorf("nothing is published at %s", url)
	case reply.status != http.StatusOK:
		return file, fmt.Errorf("%w: %s answers with status %d", errUnreachable, url, reply.status)
	case json.Unmarshal(reply.body, &file) != nil:
		return file, fmt.Errorf("%s is not the JSON that the API server gives", url)
	}
	return file, nil
}
