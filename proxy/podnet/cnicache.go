package podnet

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

const (
	// maxRecordBytes is well above a record with the most annotations that a pod can have.
	maxRecordBytes = 4 << 20
	// timestampResolution is the longest time over which a file system gives changes the same timestamp.
	timestampResolution = time.Second
)

// cniCache reads the runtime's records on demand. A record never changes once
// it is whole, so each is read once.
type cniCache struct {
	dir string

	mu      sync.Mutex
	updated time.Time
	err     error
	// listed is the folder's modification time at the last listing. It is zero if a
	// file may since have been added without changing that time.
	listed time.Time
	files  map[string]*record
	// unread holds the files that are not complete records yet, with their size at the last attempt to
	// read them.
	unread map[string]int64
}

// find says which pod is in each namespace. The result includes every record that was written
// before the time since.
func (c *cniCache) find(since time.Time, mounts ...mount) ([]lookup, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.updated.After(since) {
		c.updated, c.err = time.Now(), nil
		// A new node has no cache until its first pod starts.
		if err := c.update(); err != nil && !errors.Is(err, fs.ErrNotExist) {
			c.err = fmt.Errorf("the CNI cache cannot be read: %w", err)
		}
	}
	if c.err != nil || len(mounts) == 0 {
		return nil, c.err
	}
	return resolve(c.files, mounts), nil
}

func (c *cniCache) update() error {
	dir, err := os.Open(c.dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	info, err := dir.Stat()
	if err != nil {
		return err
	}
	if !info.ModTime().Equal(c.listed) {
		names, err := dir.Readdirnames(0)
		if err != nil {
			return err
		}
		c.keepOnly(names)
		if c.listed = info.ModTime(); c.updated.Sub(c.listed) <= timestampResolution {
			c.listed = time.Time{}
		}
	}
	for name := range c.unread {
		c.read(name)
	}
	c.unread = maps.Collect(maps.All(c.unread)) // a map never gives back the room that it had
	return nil
}

func (c *cniCache) keepOnly(names []string) {
	if c.files == nil {
		c.files = map[string]*record{}
	}
	unread := map[string]int64{}
	for _, name := range names {
		if c.files[name] == nil {
			unread[name] = c.unread[name]
		}
	}
	if c.unread = unread; len(c.files)+len(unread) > len(names) {
		slices.Sort(names)
		maps.DeleteFunc(c.files, func(name string, _ *record) bool {
			_, listed := slices.BinarySearch(names, name)
			return !listed
		})
	}
}

// read parses one file. A file that fails stays unread, and harms no other pod.
func (c *cniCache) read(name string) {
	file := filepath.Join(c.dir, name)
	info, err := os.Lstat(file)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxRecordBytes || info.Size() == c.unread[name] {
		return
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return
	}
	r, err := parseRecord(data)
	if err != nil {
		c.unread[name] = int64(len(data))
		return
	}
	r.file, r.written = name, info.ModTime()
	c.files[name] = r
	delete(c.unread, name)
}
