package aws

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/upstream"
)

// stsFailure turns the error of one call to STS into a refusal.
type stsFailure struct {
	session session
	node    *node
	// denied is the fix if the trust policy refuses, and badToken if STS rejects the token.
	denied, badToken string
	// secrets went into the call. STS quotes requests in some of its errors.
	secrets []string
}

func (f stsFailure) refusal(err error) *providers.Refusal {
	if fix := f.lastingFix(err); fix != "" {
		return refused("STS refused the role %s: %s", f.session.Role, f.cause(err)).WithFix("%s", fix)
	}
	refusal := providers.Refuse(providers.ReasonCredentialUnavailable, http.StatusServiceUnavailable,
		"could not get credentials for %s from STS: %s", f.session.Role, f.cause(err))
	switch status, wait := statusOf(err); {
	case status == 0:
		refusal.Fix = "if this lasts, check that the node can reach " + f.node.CredentialService
	case errorCode(err) == "RequestExpired", badSignature(err, "Signature expired"), badSignature(err, "not yet current"):
		refusal.Fix = "check the node's clock"
	case errorCode(err) == "SignatureDoesNotMatch":
		refusal.Fix = "check that nothing on the way to " + f.node.CredentialService + " changes the request or its Host header"
	default:
		refusal.RetryAfter = wait
	}
	return refusal
}

// lastingFix is empty for an error that may pass by itself.
func (f stsFailure) lastingFix(err error) string {
	if badSignature(err, "scoped to a valid region") {
		return fmt.Sprintf("the call was signed for %s; set --aws-region to the region of %s", f.node.stsRegion, f.node.CredentialService)
	}
	switch errorCode(err) {
	case "AccessDenied", "AccessDeniedException":
		return f.denied
	case "InvalidIdentityToken", "IDPRejectedClaim":
		return f.badToken
	case "RegionDisabledException":
		return "activate STS for " + f.node.stsRegion + " in the IAM settings of the role's account, or set --aws-sts-endpoint"
	case "MalformedPolicyDocument":
		return "check that each of the rule's policyArns exists in the role's account"
	case "PackedPolicyTooLarge":
		return "give the rule fewer policyArns, or turn its sessionTags off"
	case "ValidationError":
		return "correct the value that STS names, in the pod's rule or annotation"
	}
	return ""
}

// cause is one short line without secrets. If the body did not parse, it is quoted
// only if it is an error page, because any other body could be truncated credentials.
func (f stsFailure) cause(err error) string {
	var text string
	reply := replyOf(err)
	switch failure, isAPIError := errors.AsType[smithy.APIError](err); {
	case isAPIError && failure.ErrorCode() != "UnknownError":
		text = failure.ErrorCode() + ": " + failure.ErrorMessage()
	case reply != nil:
		text = fmt.Sprintf("a reply with status %d that is not in the format of STS", reply.StatusCode)
		if page, kept := reply.Body.(errorBody); kept && !bytes.Contains(page.whole, []byte("<Credentials>")) {
			text = strings.TrimSuffix(text+": "+upstream.PageText(page.whole, f.secrets...), ": ")
		}
	case errors.Is(err, context.DeadlineExceeded):
		text = "no reply in time"
	default:
		text = upstream.Cause(err).Error()
	}
	return upstream.Excerpt(upstream.Redact(text, f.secrets...))
}

func errorCode(err error) string {
	if failure, ok := errors.AsType[smithy.APIError](err); ok {
		return failure.ErrorCode()
	}
	return ""
}

// staleSigner reports whether STS no longer knows the keys that signed a call.
func staleSigner(err error) bool {
	code := errorCode(err)
	return code == "ExpiredToken" || code == "InvalidClientTokenId"
}

// badSignature tells the causes of SignatureDoesNotMatch apart, by their words.
func badSignature(err error, words string) bool {
	failure, ok := errors.AsType[smithy.APIError](err)
	return ok && failure.ErrorCode() == "SignatureDoesNotMatch" && strings.Contains(failure.ErrorMessage(), words)
}

// errorBody keeps the body of an error reply, so that it can be quoted after the SDK has read it.
type errorBody struct {
	io.ReadCloser
	whole []byte
}

func keepingErrors(client *http.Client) smithyhttp.ClientDoFunc {
	return func(r *http.Request) (*http.Response, error) {
		response, err := client.Do(r)
		if err != nil || response.StatusCode < http.StatusBadRequest {
			return response, err
		}
		got, err := upstream.Read(response, nil)
		if err != nil {
			return nil, err
		}
		response.Body = errorBody{io.NopCloser(bytes.NewReader(got.Body)), got.Body}
		return response, nil
	}
}
