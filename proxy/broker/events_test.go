package broker

import (
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/proxy/podlog"
	"github.com/imds-proxy/imds-proxy/proxy/policy"
)

func TestWarningsAboutAPodCountAgainstItsShareOfTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		b := New(Config{Logger: podlog.Limit(zap.New(core), prometheus.NewCounter(prometheus.CounterOpts{Name: "left_out"}))})
		pod := &policy.Pod{Namespace: "shop", Name: "api", UID: "uid", HostNetwork: true}
		caller := policy.Caller{Pod: pod}.Identity()
		decisions := []Decision{{Decision: policy.Decision{Identities: []string{"role"}}, Access: providers.Access{Caller: caller}}}
		for range 100 {
			b.prefetchFailed(caller, providers.CredentialStatus{Failure: providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden, "no")})
			b.warnOfIgnoredIdentities(pod, decisions)
		}
		if logs.Len() < 2 || logs.Len() >= 10 {
			t.Errorf("the pod caused %d lines", logs.Len())
		}
	})
}
