package aws

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash"
	"sync"
	"time"
)

// A pod's token is its expiry and an HMAC of that expiry and the client's ID.
// Tokens outlive upgrades by up to six hours, so this layout must not change.
const (
	expirySize = 8
	tokenSize  = expirySize + sha256.Size
	tokenChars = (tokenSize + 2) / 3 * 4

	minTokenKey = 16
)

var (
	errTokenForeign = errors.New("was not issued to this pod by this node")
	errTokenExpired = errors.New("has expired")
)

// tokenSigner issues and checks the session tokens of pods. It keeps no record
// of them.
type tokenSigner struct {
	encoding *base64.Encoding
	// scratch holds *tokenScratch, so that a check allocates nothing.
	scratch sync.Pool
}

type tokenScratch struct {
	mac     hash.Hash
	message []byte
	sum     [sha256.Size]byte
}

func newTokenSigner(key []byte) *tokenSigner {
	key = bytes.Clone(key)
	return &tokenSigner{
		encoding: base64.URLEncoding.Strict(),
		scratch:  sync.Pool{New: func() any { return &tokenScratch{mac: hmac.New(sha256.New, key)} }},
	}
}

func (s *tokenSigner) sign(client string, expiry uint64) (token [tokenSize]byte) {
	scratch := s.scratch.Get().(*tokenScratch)
	defer s.scratch.Put(scratch)
	scratch.message = append(binary.BigEndian.AppendUint64(scratch.message[:0], expiry), client...)
	scratch.mac.Reset()
	scratch.mac.Write(scratch.message)
	copy(token[:], scratch.message[:expirySize])
	copy(token[expirySize:], scratch.mac.Sum(scratch.sum[:0]))
	return token
}

func (s *tokenSigner) issue(client string, expires time.Time) []byte {
	token := s.sign(client, uint64(expires.UnixMilli()))
	return s.encoding.AppendEncode(nil, token[:])
}

func (s *tokenSigner) check(token string, client string, now time.Time) error {
	if len(token) != tokenChars {
		return errTokenForeign
	}
	var text, raw [tokenChars]byte
	copy(text[:], token)
	if n, err := s.encoding.Decode(raw[:], text[:]); err != nil || n != tokenSize {
		return errTokenForeign
	}
	expiry := binary.BigEndian.Uint64(raw[:])
	if want := s.sign(client, expiry); !hmac.Equal(want[:], raw[:tokenSize]) {
		return errTokenForeign
	}
	if now.UnixMilli() >= int64(expiry) {
		return errTokenExpired
	}
	return nil
}
