package upgrade

import (
	"bytes"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// The key file is this line, then the key in hexadecimal on a line of its own.
// Every later release must read it, or pods' tokens would die in an upgrade.
const (
	keyHeader = "imds-proxy token key v1\n"
	keySize   = 32
)

// TokenKey returns the key that signs pods' session tokens, and whether this
// call created it.
func (d Dir) TokenKey() (key []byte, created bool, err error) {
	path := d.Path(KeyFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		fresh := make([]byte, keySize)
		_, _ = rand.Read(fresh) // never fails
		// Of two processes that start together, only one's link succeeds.
		if err = d.write(KeyFile, keyText(fresh), os.Link); err == nil || errors.Is(err, fs.ErrExist) {
			created = err == nil
			text, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return nil, false, fmt.Errorf("token key: %w", err)
	}
	digits, ok := bytes.CutPrefix(text, []byte(keyHeader))
	key, err = hex.AppendDecode(nil, bytes.TrimSpace(digits))
	if !ok || err != nil || len(key) != keySize {
		return nil, false, fmt.Errorf("%s is not a token key that this release can read; "+
			"remove it to have a new one made, which voids the session tokens that pods hold", path)
	}
	return key, created, nil
}

// HasKey reports whether the key file holds that key.
func (d Dir) HasKey(key []byte) bool {
	text, _ := os.ReadFile(d.Path(KeyFile)) // an unreadable file does not hold it
	return bytes.Equal(text, keyText(key))
}

// RestoreKey makes the key file hold that key.
func (d Dir) RestoreKey(key []byte) error {
	if d.HasKey(key) {
		return nil
	}
	return d.Replace(KeyFile, keyText(key))
}

func keyText(key []byte) []byte { return fmt.Appendf(nil, "%s%x\n", keyHeader, key) }
