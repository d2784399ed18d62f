package aws

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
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

// limit makes the credential expire no later than latest, whatever its issuer said.
// It also rounds the expiry down to the whole second that clients are told.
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

// savedCredential is a credential in a snapshot.
type savedCredential struct {
	Role, Account                 string
	AccessKeyID, SecretKey, Token string
	Updated, Expires              time.Time
}

func codec(name string, cfg providers.Config) cache.Codec[session, *credential] {
	return cache.Codec[session, *credential]{
		Settings: []string{
			name, "v1", fmt.Sprint(cfg.Upstream), fmt.Sprint(cfg.AWS.STSEndpoint), cfg.AWS.Region,
			cfg.AWS.BaseRoleARN, cfg.AWS.IntermediateRole, cfg.AWS.TokenAudience, cfg.AWS.ClusterARN,
		},
		Encode: func(c *credential) []byte {
			encoded, _ := json.Marshal(savedCredential{ // strings, and times within hours of now
				c.role, c.account, c.accessKeyID, c.secretKey.Reveal(), c.token.Reveal(), c.updated, c.expires,
			})
			return encoded
		},
		Decode: func(s session, encoded []byte) (*credential, bool) {
			var saved savedCredential
			err := json.Unmarshal(encoded, &saved)
			c := &credential{
				role: saved.Role, accessKeyID: saved.AccessKeyID, secretKey: providers.NewSecret(saved.SecretKey), token: providers.NewSecret(saved.Token),
				updated: saved.Updated, expires: saved.Expires,
			}
			identity, _ := s.Names()
			c.prepareReplies(identity, saved.Account)
			return c, err == nil && c.usable()
		},
	}
}

// Snapshot includes the proxy's own credentials: the node's, and the intermediate role's.
func (p *provider) Snapshot() []byte { return append(p.Store.Snapshot(), p.signers.Snapshot()...) }

// Restore takes in what Snapshot returned.
func (p *provider) Restore(snapshot []byte) (int, error) {
	// Signers come first, since a session whose renewal is due needs them.
	signers, signersErr := p.signers.Restore(snapshot)
	sessions, err := p.Store.Restore(snapshot)
	return signers + sessions, cmp.Or(err, signersErr)
}

// Forget also drops the proxy's own credentials of that identity.
func (p *provider) Forget(identity string) int {
	return p.signers.Forget(identity) + p.Store.Forget(identity)
}
