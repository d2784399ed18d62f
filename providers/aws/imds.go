package aws

import (
	"context"
	"errors"
	"io"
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

// metadataClient stays near half of the 100 or so requests a second that fit
// in an instance's 1024 packets, which it shares with DNS and NTP.
func metadataClient(observer providers.Observer) *http.Client {
	return upstream.Metadata(upstream.Limits{PerSecond: 40, Burst: 20}, observer)
}

// metadataService is the node's one IMDSv2 session. Its token stays inside the
// SDK's client, which replaces it before it lapses and after a 401.
type metadataService struct {
	client *imds.Client
}

func newMetadataService(endpoint *url.URL, client *http.Client) *metadataService {
	return &metadataService{client: imds.New(imds.Options{
		// These two shut out the SDK's environment variables.
		Endpoint:          endpoint.String(),
		ClientEnableState: imds.ClientEnabled,
		// Otherwise one failed PUT would mean IMDSv1 until the next 401.
		EnableFallback: awssdk.FalseTernary,
		HTTPClient:     tokenWatcher{client},
		// The SDK's own delay is a second, which is longer than pods wait.
		Retryer:                  retryOnce(20 * time.Millisecond),
		DisableDefaultMaxBackoff: true,
	})}
}

// tokenWatcher sees the SDK's requests for a session token. It makes the SDK
// renew early, and notes a failure, since the SDK's error cannot be unwrapped.
type tokenWatcher struct{ client *http.Client }

// tokenErrKey holds, in a call's context, the *error that tokenWatcher sets.
type tokenErrKey struct{}

func (w tokenWatcher) Do(r *http.Request) (*http.Response, error) {
	if r.Method != http.MethodPut {
		return w.client.Do(r)
	}
	// Every call waits for this token, including the calls for credentials.
	reply, err := w.client.Do(r.WithContext(upstream.Urgent(r.Context())))
	failure := err
	if err == nil {
		if seconds, _ := strconv.Atoi(reply.Header.Get(ttlHeader)); reply.StatusCode == http.StatusOK && seconds > 0 {
			// The SDK would use the token to its last instant.
			reply.Header.Set(ttlHeader, strconv.Itoa(seconds-seconds/10))
		} else {
			page, _ := io.ReadAll(reply.Body) // it is in memory, and the SDK reads no token from it
			failure = &statusError{Reply: &upstream.Reply{Status: reply.StatusCode, Header: reply.Header, Body: page}, forToken: true}
		}
	}
	if noted, ok := r.Context().Value(tokenErrKey{}).(*error); ok {
		*noted = failure
	}
	return reply, err
}

// retryOnce hides a transient failure from a pod whose SDK makes one attempt.
// Longer delays, such as those that a server asks for, are the cache's job.
func retryOnce(delay time.Duration, codes ...string) awssdk.Retryer {
	askedToWait := retry.IsErrorRetryableFunc(func(err error) awssdk.Ternary {
		if status, wait := statusOf(err); status == http.StatusTooManyRequests || wait > 0 {
			return awssdk.FalseTernary
		}
		return awssdk.UnknownTernary
	})
	return retry.AddWithErrorCodes(retry.NewStandard(func(o *retry.StandardOptions) {
		o.MaxAttempts = 2
		o.Backoff = retry.BackoffDelayerFunc(func(int, error) (time.Duration, error) {
			return lifecycle.Backoff{First: delay, Max: delay}.Delay(1), nil
		})
		// A shared budget would let one failing identity spend the others' retries.
		o.RateLimiter = ratelimit.None
		o.Retryables = append([]retry.IsErrorRetryable{askedToWait}, o.Retryables...)
	}), codes...)
}

// replyOf returns the reply behind an error of the SDK, or nil.
func replyOf(err error) *smithyhttp.Response {
	var failure interface{ HTTPResponse() *smithyhttp.Response }
	if errors.As(err, &failure) {
		if reply := failure.HTTPResponse(); reply != nil && reply.Response != nil && reply.StatusCode != 0 {
			return reply
		}
	}
	return nil
}

// statusOf reads the reply behind an error of the SDK. The status is zero if there was none.
func statusOf(err error) (status int, retryAfter time.Duration) {
	if reply := replyOf(err); reply != nil {
		return reply.StatusCode, upstream.RetryAfter(reply.Header)
	}
	return 0, 0
}

// statusError is a status of the metadata service other than 200 and 404.
type statusError struct {
	*upstream.Reply
	forToken bool
}

func (e *statusError) Error() string {
	text := "the node's metadata service answered " + e.Summary()
	if e.forToken {
		return text + " and gave the proxy no session token"
	}
	return text
}

// get asks for a path that the table has rebuilt. Nothing from a pod's request is sent.
func (m *metadataService) get(ctx context.Context, path string) (*upstream.Reply, error) {
	reply, err := m.exchange(ctx, path)
	if err == nil && reply.Status == http.StatusMovedPermanently && !strings.HasSuffix(path, "/") {
		// Older hosts want a directory's slash, and many clients follow no redirect.
		reply, err = m.exchange(ctx, path+"/")
	}
	if err == nil && reply.Status != http.StatusOK && reply.Status != http.StatusNotFound {
		return nil, &statusError{Reply: reply}
	}
	return reply, err
}

// exchange uses the SDK's session for any path. It wraps the SDK's HTTP client to set
// the path, and to keep the status and headers that the SDK would drop. The SDK sends
// the token's PUT through the unwrapped client.
func (m *metadataService) exchange(ctx context.Context, path string) (*upstream.Reply, error) {
	var got *upstream.Reply
	var tokenErr error
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, tokenErrKey{}, &tokenErr), exchangeTimeout)
	defer cancel()
	_, err := m.client.GetMetadata(ctx, nil, func(o *imds.Options) {
		next := o.HTTPClient
		o.HTTPClient = smithyhttp.ClientDoFunc(func(r *http.Request) (*http.Response, error) {
			r.URL.Path = path
			var err error
			if got, err = upstream.Read(next.Do(r)); err != nil {
				return nil, err
			}
			return &http.Response{StatusCode: got.Status, Header: got.Header, Body: http.NoBody}, nil
		})
	})
	switch {
	case tokenErr != nil:
		return nil, upstream.Cause(tokenErr)
	case got == nil:
		return nil, upstream.Cause(err)
	}
	return got, nil
}

// probe reports whether endpoint speaks IMDSv2. Other clouds imitate EC2's
// paths, but refuse the PUT.
func probe(ctx context.Context, endpoint *url.URL) (bool, error) {
	client := metadataClient(nil)
	defer client.CloseIdleConnections()
	reply, err := newMetadataService(endpoint, client).get(ctx, latestPrefix+"meta-data/instance-id")
	if err == nil {
		return reply.Status == http.StatusOK, nil
	}
	if failure, ok := errors.AsType[*statusError](err); ok &&
		failure.Status < http.StatusInternalServerError && failure.Status != http.StatusTooManyRequests {
		return false, nil
	}
	return false, err
}
