//go:build !linux

package policy

import (
	"io/fs"
	"os"
	"time"
)

// lockOutWriters does nothing, because only Linux has leases.
func lockOutWriters(*os.File) (locked bool, err error) { return false, nil }

func changeTime(info fs.FileInfo) time.Time { return info.ModTime() }
