package aws

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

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
