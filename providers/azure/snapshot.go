package azure

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/imds-proxy/imds-proxy/providers"
	"github.com/imds-proxy/imds-proxy/providers/internal/cache"
)

// savedToken is a token in a snapshot.
type savedToken struct {
	Token              string
	Holder             ids
	NotBefore, Expires time.Time
}

func codec(cfg providers.Config) cache.Codec[tokenKey, *token] {
	return cache.Codec[tokenKey, *token]{
		Settings: []string{
			"azure", "v1", fmt.Sprint(cfg.Upstream), fmt.Sprint(cfg.Azure.AuthorityHost), cfg.Azure.TenantID,
			cfg.Azure.ClientSecretFile, cfg.Azure.ClientCertificateFile,
		},
		Encode: func(t *token) []byte {
			encoded, _ := json.Marshal(savedToken{t.value.Reveal(), t.holder, t.notBefore, t.expires})
			return encoded // nil for an absurd expiry, and Decode then leaves the token out
		},
		Decode: func(key tokenKey, encoded []byte) (*token, bool) {
			var saved savedToken
			if json.Unmarshal(encoded, &saved) != nil || saved.Token == "" {
				return nil, false
			}
			t, refusal := newToken(key, rawToken{value: providers.NewSecret(saved.Token), expires: saved.Expires, echoed: saved.Holder})
			if refusal != nil {
				return nil, false
			}
			t.notBefore = saved.NotBefore
			return t, true
		},
	}
}
