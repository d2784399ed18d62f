package aws

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/imds-proxy/imds-proxy/internal/lifecycle"
	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// exchangeTimeout is short because a call that hangs while it asks for the session
// token holds up all other calls.
const exchangeTimeout = 3 * time.Second

// metadataService is the node's only IMDSv2 session. Its token stays inside the
// SDK's client, which replaces it before it lapses and after a 401.
type metadataService struct {
	*upstream.Client
	sdk *imds.Client
}

func newMetadataService(cfg providers.Config) metadataService {
	// These limits stay near half of the 100 or so requests a second that fit in an
	// instance's 1024 packets, which it shares with DNS and NTP.
	m := metadataService{Client: upstream.Metadata(cfg, upstream.Limits{PerSecond: 40, Burst: 20})}
	m.sdk = imds.New(imds.Options{
		// Setting these two options stops the SDK from reading its environment variables.
		Endpoint:          fmt.Sprint(cfg.Upstream),
		ClientEnableState: imds.ClientEnabled,
		// With the fallback on, one failed PUT would make the SDK use IMDSv1 until the next 401.
		EnableFallback: awssdk.FalseTernary,
		HTTPClient:     smithyhttp.ClientDoFunc(m.putToken),
		// The SDK's own delay is a second, which is longer than pods wait.
		Retryer:                  retryOnce(20 * time.Millisecond),
		DisableDefaultMaxBackoff: true,
	})
	return m
}

// putToken sends the SDK's request for a session token. Every call waits for that
// token, including the calls for credentials, so it is urgent.
func (m metadataService) putToken(r *http.Request) (*http.Response, error) {
	reply, err := m.RoundTrip(r.WithContext(upstream.Urgent(r.Context())))
	if err != nil {
		return nil, err
	}
	if seconds, err := strconv.Atoi(reply.Header.Get(ttlHeader)); err == nil {
		// The lifetime is cut by a tenth, because the SDK would use the token to its last instant.
		reply.Header.Set(ttlHeader, strconv.Itoa(seconds-seconds/10))
	}
	return reply, nil
}

// get asks for a path that the table has rebuilt. Any status but 200 and 404 is an error,
// and is never passed on: a 401 or a 403 would be about the proxy, not the pod.
func (m metadataService) get(ctx context.Context, path string) (*upstream.Result, error) {
	got := m.exchange(ctx, path)
	if got.Status == http.StatusMovedPermanently && !strings.HasSuffix(path, "/") {
		// Older hosts redirect a directory that lacks its slash, and many clients follow no redirect.
		got = m.exchange(ctx, path+"/")
	}
	if got.Method == http.MethodGet && (got.Status == http.StatusOK || got.Status == http.StatusNotFound) {
		return got, nil
	}
	refusal := got.Unavailable()
	if got.Method == http.MethodPut {
		refusal.Message = "the proxy has no session token, because " + refusal.Message
	}
	if got.Status == http.StatusForbidden {
		refusal.Fix = "turn the instance's metadata service on: aws ec2 modify-instance-metadata-options --instance-id ID --http-endpoint enabled"
	}
	return got, refusal
}

// exchange gets any path with the SDK's session token. If the SDK could not get a token, it returns
// the result of that PUT instead.
func (m metadataService) exchange(ctx context.Context, path string) *upstream.Result {
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	ctx, got := m.Record(ctx)
	_, err := m.sdk.GetMetadata(ctx, nil, func(o *imds.Options) {
		// This client gets only the GET. The SDK sends its PUT through putToken.
		o.HTTPClient = smithyhttp.ClientDoFunc(func(r *http.Request) (*http.Response, error) {
			r.URL.Path = path
			return m.RoundTrip(r)
		})
	})
	got.Err = cmp.Or(got.Err, err)
	return got
}

// retryOnce hides a transient failure from a pod whose SDK makes one attempt. Longer delays, such
// as a server's Retry-After, are left to the cache.
func retryOnce(delay time.Duration, codes ...string) awssdk.Retryer {
	askedToWait := retry.IsErrorRetryableFunc(func(err error) awssdk.Ternary {
		var failure interface{ HTTPResponse() *smithyhttp.Response }
		if !errors.As(err, &failure) || failure.HTTPResponse() == nil || failure.HTTPResponse().Response == nil {
			return awssdk.UnknownTernary
		}
		if reply := failure.HTTPResponse(); reply.StatusCode == http.StatusTooManyRequests || upstream.RetryAfter(reply.Header) > 0 {
			return awssdk.FalseTernary
		}
		return awssdk.UnknownTernary
	})
	return retry.AddWithErrorCodes(retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = 2
		o.Backoff = retry.BackoffDelayerFunc(func(int, error) (time.Duration, error) {
			return lifecycle.Backoff{First: delay, Max: delay}.Delay(1), nil
		})
		// The SDK's budget of retries is shared, so one failing identity could use up the retries of all
		// the others.
		o.RateLimiter = ratelimit.None
		o.Retryables = append([]retry.IsErrorRetryable{askedToWait}, o.Retryables...)
	}), codes...)
}

// probe reports whether endpoint speaks IMDSv2. Other clouds imitate EC2's
// paths, but refuse the PUT.
func probe(ctx context.Context, endpoint *url.URL) (bool, error) {
	service := newMetadataService(providers.Config{Upstream: endpoint})
	defer service.Close()
	got, err := service.get(ctx, latestPrefix+"meta-data/instance-id")
	if got.Transient() {
		return false, err
	}
	return err == nil && got.Status == http.StatusOK, nil
}
