package providers

import (
	"crypto/sha256"
	"encoding/hex"
)

// Secret is text that must never be printed. The text sits behind a function
// because fmt does not call String on an unexported field. This way fmt sees only
// an address there, and JSON sees {}.
type Secret struct{ reveal func() string }

// NewSecret wraps a secret.
func NewSecret(text string) Secret {
	return Secret{reveal: func() string { return text }}
}

// Reveal returns the secret. Call it only to put the secret into a request or a reply.
func (s Secret) Reveal() string {
	if s.reveal == nil {
		return ""
	}
	return s.reveal()
}

// Digest identifies the secret in the audit log without revealing it.
func (s Secret) Digest() string {
	sum := sha256.Sum256([]byte(s.Reveal()))
	return hex.EncodeToString(sum[:8])
}

func (Secret) String() string { return "[redacted]" }
