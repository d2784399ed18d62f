package kube_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"k8s.io/client-go/rest"

	"github.com/imds-proxy/imds-proxy/loadtest/emulator/apiserver"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/kube"
)

var cloudAudiences = []string{"sts.amazonaws.com", "api://AzureADTokenExchange"}

func TestAPodsOwnTokenTellsTheServersAudiencesWithoutACall(t *testing.T) {
	token, _ := jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.RegisteredClaims{
		Subject: "system:serviceaccount:kube-system:imds-proxy", Audience: []string{"api", "sts.amazonaws.com"},
	}).SignedString([]byte("key"))
	file := filepath.Join(t.TempDir(), "token")
	if err := os.WriteFile(file, []byte(token+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, settings := range []*rest.Config{{BearerToken: token}, {BearerTokenFile: file}} {
		settings.Host = "http://api.invalid"
		client, err := kube.New(kube.Config{REST: settings})
		if err != nil {
			t.Fatal(err)
		}
		if got, err := client.AcceptedAudiences(t.Context(), cloudAudiences, providers.Caller{}); err != nil || !slices.Equal(got, cloudAudiences[:1]) {
			t.Errorf("got %v, %v", got, err)
		}
	}
}

func TestWithOtherCredentialsAMintedTokenIsTried(t *testing.T) {
	api := apiserver.New()
	made := api.PutPod(apiserver.Pod{Namespace: "shop", Name: "api", ServiceAccount: "default"})
	pod := providers.Caller{Namespace: made.Namespace, Pod: made.Name, UID: made.UID, ServiceAccount: made.ServiceAccount}
	for name, test := range map[string]struct {
		accepts string
		pod     providers.Caller
		want    []string
		fails   bool
	}{
		"a sound server":                 {accepts: "api", pod: pod},
		"one that accepts a cloud's":     {accepts: cloudAudiences[1], pod: pod, want: cloudAudiences[1:]},
		"one that accepts any token":     {pod: pod, fails: true},
		"a node with no pod to mint for": {accepts: "api", fails: true},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var claims jwt.RegisteredClaims
			_, _, _ = jwt.NewParser().ParseUnverified(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), &claims)
			if r.URL.Path != "/version" {
				api.ServeHTTP(w, r)
			} else if test.accepts != "" && !slices.Contains(claims.Audience, test.accepts) {
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))
		client, err := kube.New(kube.Config{REST: &rest.Config{Host: server.URL, BearerToken: "static"}})
		if err != nil {
			t.Fatal(err)
		}
		if got, err := client.AcceptedAudiences(t.Context(), cloudAudiences, test.pod); (err != nil) != test.fails || !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
		server.Close()
	}
}
