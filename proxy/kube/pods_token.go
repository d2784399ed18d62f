package kube

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
)

// tokenAttempts is how many pods are tried when the watch is behind on deletions.
const tokenAttempts = 3

// Token returns a token of the service account, bound to one of its pods on this node.
func (s *Store) Token(ctx context.Context, namespace, serviceAccount, audience string, lifetime time.Duration) (string, error) {
	pods := s.podsOf(namespace, serviceAccount)
	err := fmt.Errorf("no pod on this node uses the service account %s/%s", namespace, serviceAccount)
	for _, pod := range pods[:min(len(pods), tokenAttempts)] {
		var token string
		if token, err = s.cfg.Client.Token(ctx, pod, audience, lifetime); !errors.Is(err, ErrPodGone) {
			return token, err
		}
	}
	return "", err
}

// podsOf puts terminating pods last, as the likeliest to be gone.
func (s *Store) podsOf(namespace, serviceAccount string) []providers.Caller {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var staying, terminating []providers.Caller
	for _, e := range s.pods {
		if e.pod.Namespace != namespace || e.pod.ServiceAccount != serviceAccount {
			continue
		}
		pod := providers.Caller{Namespace: namespace, Pod: e.pod.Name, UID: e.pod.UID, ServiceAccount: serviceAccount}
		if e.terminating {
			terminating = append(terminating, pod)
		} else {
			staying = append(staying, pod)
		}
	}
	return append(staying, terminating...)
}
