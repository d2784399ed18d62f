package aws

import (
	"cmp"
	"context"
	"net/http"
	"time"

	awssdk "github.com/aws/aws-sdk-go-v2/aws"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

// nodeIdentity stands for the node's role in refusals and the audit log.
const nodeIdentity = "node"

// credential is one set of keys, with the replies that serve it.
type credential struct {
	// role is an ARN; for the node it is the name that IMDS lists.
	role             string
	accessKeyID      string
	secretKey        providers.Secret
	token            providers.Secret
	updated, expires time.Time
	account          string

	plain, extended *providers.Reply
}

// usable reports whether all three keys are there, and look like keys.
func (c *credential) usable() bool {
	return len(c.accessKeyID) > 0 && len(c.accessKeyID) <= 128 && plainName(c.accessKeyID) &&
		c.secretKey.Reveal() != "" && c.token.Reveal() != "" && !c.expires.IsZero()
}

// limit ends the credential's life no later than latest, whatever its issuer
// said, and on the whole second that clients are told.
func (c *credential) limit(latest time.Time) {
	if c.expires.After(latest) {
		c.expires = latest
	}
	c.expires = c.expires.Truncate(time.Second)
}

func (c *credential) prepareReplies(identity, account string) {
	c.account, c.updated = account, cmp.Or(c.updated, time.Now())
	document := credentialDocument{
		Code:            "Success",
		LastUpdated:     wireTime(c.updated),
		Type:            "AWS-HMAC",
		AccessKeyID:     c.accessKeyID,
		SecretAccessKey: c.secretKey.Reveal(),
		Token:           c.token.Reveal(),
		Expiration:      wireTime(c.expires),
	}
	c.plain = jsonReply(document)
	document.AccountID = account
	c.extended = jsonReply(document)
	c.plain.Disclosure = &providers.Disclosure{Identity: identity, CredentialID: c.accessKeyID}
	c.extended.Disclosure = c.plain.Disclosure
}

// Retrieve lets the credential sign a call to STS.
func (c *credential) Retrieve(context.Context) (awssdk.Credentials, error) {
	return awssdk.Credentials{AccessKeyID: c.accessKeyID, SecretAccessKey: c.secretKey.Reveal(), SessionToken: c.token.Reveal()}, nil
}

func (p *provider) fetchSession(ctx context.Context, s session) (cache.Item[*credential], error) {
	switch s.Via {
	case providers.ViaNode:
		return p.fetchNodeCredential(ctx)
	case providers.ViaWebIdentity:
		return p.startSession(ctx, s, p.assumeRoleWithWebIdentity)
	case providers.ViaAssumeRole:
		return p.startSession(ctx, s, p.assumeRoleForPod)
	}
	return cache.Item[*credential]{}, providers.Refuse(providers.ReasonCredentialRefused, http.StatusForbidden,
		"via: %s is not a way to an AWS role", s.Via)
}
