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
	// maxRecord is well above a record with the most annotations that a pod can have.
	maxRecord = 4 << 20
	// coarsestTime is the longest that a file system gives two changes the same time.
	coarsestTime = time.Second
)

// cache reads the runtime's records when it is asked to. A record never changes once
// it is whole, so each is read once.
type cache struct {
	dir string

	mu      sync.Mutex
	updated time.Time
	fault   error
	// listed is the folder's own time at the last listing, or zero if a file may since
	// have been added without changing it.
	listed time.Time
	files  map[string]*record
	// unread holds the files that are no whole record yet, with the size that they had.
	unread map[string]int64
}

// find says which pod is in each namespace, by all records written before a time.
func (c *cache) find(since time.Time, mounts ...mount) ([]finding, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.updated.After(since) {
		c.updated, c.fault = time.Now(), nil
		// A new node has no cache until its first pod starts.
		if err := c.update(); err != nil && !errors.Is(err, fs.ErrNotExist) {
			c.fault = fmt.Errorf("the CNI cache cannot be read: %w", err)
		}
	}
	if c.fault != nil || len(mounts) == 0 {
		return nil, c.fault
	}
	return resolve(c.files, mounts), nil
}

func (c *cache) update() error {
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
		if c.listed = info.ModTime(); c.updated.Sub(c.listed) <= coarsestTime {
			c.listed = time.Time{}
		}
	}
	for name := range c.unread {
		c.read(name)
	}
	c.unread = maps.Collect(maps.All(c.unread)) // a map never gives back the room that it had
	return nil
}

func (c *cache) keepOnly(names []string) {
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

// read leaves a file among the unread if it fails, so that no other pod is harmed.
func (c *cache) read(name string) {
	file := filepath.Join(c.dir, name)
	info, err := os.Lstat(file)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxRecord || info.Size() == c.unread[name] {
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
