package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/imds-proxy/imds-proxy/providers"
)

const (
	// ShortestToken is the shortest life that the API server grants.
	ShortestToken = 10 * time.Minute

	// The chart's values that govern TokenRequest.
	mintValue      = "serviceAccountTokens.enabled=true"
	audiencesValue = "serviceAccountTokens.audiences"

	// otherNode is how the chart's admission policy refuses a pod of another node.
	// It reads a cache, in which a pod that was just bound may have no node yet.
	otherNode = "only for pods on its own node"
	// The pauses between attempts double, and add up to under half a second.
	firstBindPause, lastBindPause = 15 * time.Millisecond, 240 * time.Millisecond
)

// ErrPodGone means that a token could not be bound to a pod, which has been
// deleted or replaced. Another pod of the service account may still do.
var ErrPodGone = errors.New("the pod no longer exists")

type objectReference struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
}

type tokenRequest struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Spec       struct {
		Audiences         []string        `json:"audiences"`
		ExpirationSeconds int             `json:"expirationSeconds"`
		BoundObjectRef    objectReference `json:"boundObjectRef"`
	} `json:"spec"`
}

// Token mints a token of the pod's service account, bound to that pod. A
// refusal that will last until somebody acts is a *providers.Refusal.
func (c *Client) Token(ctx context.Context, pod providers.Caller, audience string, lifetime time.Duration) (string, error) {
	if audience == "" {
		// The server would fill in its own, and the token would open the cluster.
		return "", errors.New("a service account token needs an audience")
	}
	request := tokenRequest{APIVersion: "authentication.k8s.io/v1", Kind: "TokenRequest"}
	request.Spec.Audiences = []string{audience}
	request.Spec.ExpirationSeconds = int(max(lifetime, ShortestToken).Seconds())
	request.Spec.BoundObjectRef = objectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Pod, UID: pod.UID}
	post := c.rest.Post().AbsPath("/api/v1/namespaces", pod.Namespace, "serviceaccounts", pod.ServiceAccount, "token").
		SetHeader("Content-Type", "application/json").MaxRetries(0)
	body, err := sendJSON(ctx, post, request)
	for pause := firstBindPause; pause <= lastBindPause && isOtherNode(err); pause *= 2 {
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
		body, err = sendJSON(ctx, post, request)
	}
	if err != nil {
		return "", tokenError(pod, err)
	}
	var reply struct {
		Status struct {
			Token string `json:"token"`
		} `json:"status"`
	}
	// The decoder's error could quote the token.
	if json.Unmarshal(body, &reply) != nil || reply.Status.Token == "" {
		return "", errors.New("the Kubernetes API server's reply holds no service account token")
	}
	return reply.Status.Token, nil
}

func isOtherNode(err error) bool { return err != nil && strings.Contains(err.Error(), otherNode) }

func tokenError(pod providers.Caller, err error) error {
	account := pod.Namespace + "/" + pod.ServiceAccount
	refusal := providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden,
		"the Kubernetes API server refused a token for the service account %s: %v", account, err)
	var status *apierrors.StatusError
	switch {
	case !errors.As(err, &status), isOtherNode(err):
	case apierrors.IsNotFound(err) && status.ErrStatus.Details != nil && status.ErrStatus.Details.Kind == "serviceaccounts":
		return refusal.WithFix("create the service account")
	case apierrors.IsNotFound(err), apierrors.IsConflict(err):
		return fmt.Errorf("bind a token of the service account %s: %w", account, ErrPodGone)
	case strings.Contains(status.ErrStatus.Message, "ValidatingAdmissionPolicy"):
		return refusal.WithFix("the chart's admission policy allows tokens only for the audiences in the value %s", audiencesValue)
	case apierrors.IsForbidden(err):
		return refusal.WithFix("set the chart value %s to let the proxy mint tokens", mintValue)
	case apierrors.IsInvalid(err), apierrors.IsBadRequest(err):
		return refusal
	}
	return fmt.Errorf("get a token for the service account %s from the Kubernetes API server: %w", account, err)
}
