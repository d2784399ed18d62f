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

const discoveryPath = "/.well-known/openid-configuration"

// signer is what a fresh service account token says of who signed it.
type signer struct{ issuer, keyID, algorithm string }

// checkIssuer looks at the cluster's issuer as a cloud does, through its published files.
func checkIssuer(n *node) finding {
	s, err := n.freshSigner()
	if err != nil {
		return found(NotChecked, "%v", err)
	}
	// Without --federate, it may be that no pod exchanges a token.
	wrong, doubtful := Warning, NotChecked
	if len(n.Federated) > 0 {
		doubtful = Warning
	}
	uploadsOnly := len(n.Federated) > 0
	for _, cloud := range n.Federated {
		advice := cloud.Advice
		if !advice.TakesUploadedKeys {
			wrong, uploadsOnly = Failure, false
		}
		if advice.Algorithms != nil && !slices.Contains(advice.Algorithms, s.algorithm) {
			return found(Warning, "the cluster signs tokens with %s, and %s takes only %s", s.algorithm, advice.Service, strings.Join(advice.Algorithms, " and ")).
				fix("# Give kube-apiserver an RSA --service-account-signing-key-file: docs/anywhere.md#rotating-the-key")
		}
	}
	switch {
	case !s.isPrivate():
		return n.comparePublished(s, wrong, doubtful)
	case uploadsOnly:
		return found(NotChecked, "the issuer %s is private, so the cloud must have an upload of the key %s", s.issuer, s.keyID)
	}
	return found(doubtful, "the issuer %s is no public https URL, so no cloud can fetch its keys", s.issuer).
		fix("# Put a public --service-account-issuer first on kube-apiserver: docs/anywhere.md#publish-the-issuer")
}

// freshSigner mints a token, because the proxy's own may be older than a change of issuer or key.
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
		return signer{}, errors.New("the API server's token is no JSON Web Token") // the cause could quote it
	}
	keyID, _ := parsed.Header["kid"].(string)
	return signer{claims.Issuer, keyID, parsed.Method.Alg()}, nil
}

func (s signer) isPrivate() bool {
	at, err := url.Parse(s.issuer)
	return err != nil || at.Scheme != "https" || strings.HasPrefix(at.Hostname()+".", "kubernetes.default.")
}

// comparePublished gives the result wrong for files that a cloud would refuse, and
// doubtful for those that only this node may be unable to reach.
func (n *node) comparePublished(s signer, wrong, doubtful report.Result) finding {
	discoveryURL := strings.TrimSuffix(s.issuer, "/") + discoveryPath
	republish := []string{"kubectl get --raw " + discoveryPath + " > openid-configuration", "# Publish it at " + discoveryURL}
	discovery, fault := fetchPublished[struct {
		Issuer  string `json:"issuer"`
		KeysURL string `json:"jwks_uri"`
	}](n, discoveryURL, wrong, doubtful)
	switch {
	case fault != nil:
		return fault.fix(republish...)
	case discovery.Issuer != s.issuer:
		return found(wrong, "tokens have the issuer %q, but %s has %q", s.issuer, discoveryURL, discovery.Issuer).fix(republish...)
	case !strings.HasPrefix(discovery.KeysURL, "https://"):
		return found(wrong, "the jwks_uri of %s is %q, which is no https URL", discoveryURL, discovery.KeysURL).
			fix("# Set kube-apiserver's --service-account-jwks-uri, and then:").fix(republish...)
	}

	republish = []string{
		"kubectl get --raw /openid/v1/jwks > jwks",
		"# Publish it at " + discovery.KeysURL + ", which is kube-apiserver's --service-account-jwks-uri and must be public.",
	}
	type key struct {
		ID string `json:"kid"`
	}
	set, fault := fetchPublished[struct {
		Keys []key `json:"keys"`
	}](n, discovery.KeysURL, wrong, doubtful)
	switch {
	case fault != nil:
		return fault.fix(republish...)
	case !slices.Contains(set.Keys, key{s.keyID}):
		// Kubernetes derives a key's id from the key.
		return found(wrong, "tokens are signed with the key %s, which %s lacks", s.keyID, discovery.KeysURL).
			because(fmt.Sprintf("it has %d other keys", len(set.Keys))).fix(republish...)
	}
	return found(OK, "%s publishes the key %s, which signs the cluster's tokens", s.issuer, s.keyID)
}

func fetchPublished[T any](n *node, url string, wrong, doubtful report.Result) (file T, fault *finding) {
	reply, err := n.get(url, true)
	switch {
	case err != nil:
		return file, new(found(doubtful, "%s cannot be fetched from this node; the clouds must be able to", url).because(err.Error()))
	case reply.status == http.StatusNotFound:
		return file, new(found(wrong, "nothing is published at %s", url))
	case reply.status != http.StatusOK:
		return file, new(found(doubtful, "%s answers this node with status %d; the clouds need 200, without credentials", url, reply.status))
	}
	if err := json.Unmarshal(reply.body, &file); err != nil {
		return file, new(found(wrong, "%s is not the JSON that the API server gives", url).because(err.Error()))
	}
	return file, nil
}
