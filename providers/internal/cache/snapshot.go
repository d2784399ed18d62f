package cache

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

// Codec carries a store's credentials to the next process.
type Codec[K, V any] struct {
	// Settings names the store and the version of Encode's format, and then gives
	// each input of a fetch that is not in the key. A snapshot's credentials are
	// taken in only where all of these are equal.
	Settings []string
	// Encode returns JSON, secrets included. Decode is not ok for any other.
	Encode func(value V) []byte
	Decode func(key K, encoded []byte) (value V, ok bool)
}

// record is one line of a snapshot. Each names its settings, so the snapshots of
// several stores can be joined.
type record struct {
	Settings string
	Key      json.RawMessage
	Entry    Saved
	Value    json.RawMessage
}

func (c *Codec[K, V]) digest() string {
	return fmt.Sprintf("%.12x", sha256.Sum256(fmt.Appendf(nil, "%q", c.Settings)))
}

// Snapshot is Provider.Snapshot.
func (s *Store[K, V]) Snapshot() []byte {
	var snapshot bytes.Buffer
	encoder, settings := json.NewEncoder(&snapshot), s.codec.digest()
	s.Save(func(key K, entry Saved, value V) {
		// An entry that JSON cannot hold, as with an absurd expiry, is fetched again.
		if encodedKey, err := json.Marshal(key); err == nil {
			_ = encoder.Encode(record{settings, encodedKey, entry, s.codec.Encode(value)})
		}
	})
	return snapshot.Bytes()
}

// Restore is Provider.Restore. With an error, it has still taken in every
// line that could be read.
func (s *Store[K, V]) Restore(snapshot []byte) (restored int, err error) {
	settings := s.codec.digest()
	for line := range bytes.Lines(snapshot) {
		var r record
		if json.Unmarshal(line, &r) != nil {
			// The parser's error could quote a secret.
			err = errors.New("a line of the snapshot is malformed")
			continue
		}
		key, known := decodeKey[K](r.Key)
		if r.Settings != settings || !known || r.Entry.Expires.IsZero() {
			continue
		}
		if value, ok := s.codec.Decode(key, r.Value); ok && s.Load(key, r.Entry, value) {
			restored++
		}
	}
	return restored, err
}

// decodeKey refuses the key of a release whose keys have other fields. Read
// without one of them, it would be the key of another caller's credential.
func decodeKey[K any](encoded []byte) (key K, ok bool) {
	if json.Unmarshal(encoded, &key) != nil {
		return key, false
	}
	again, err := json.Marshal(key)
	return key, err == nil && bytes.Equal(again, encoded)
}

// Forget is Provider.Forget. No cloud tells two identities apart by case.
func (s *Store[K, V]) Forget(identity string) int {
	return s.Drop(func(key K) bool {
		name, _ := key.Names()
		return strings.HasSuffix("/"+strings.ToLower(name), "/"+strings.ToLower(identity))
	})
}
