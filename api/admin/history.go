package admin

import (
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/tokend/tokend/api"
)

// A historyCache reads the daemon's record of use once for each time that it is saved.
type historyCache struct {
	dir   string // empty for none
	store string

	mu      sync.Mutex
	file    fs.FileInfo
	history *api.LastUse
}

// get returns nil if nothing is known about the use of this store's tokens.
func (c *historyCache) get() *api.LastUse {
	if c.dir == "" {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	file, err := os.Lstat(filepath.Join(c.dir, "last-use.json"))
	if err != nil {
		return nil
	}
	if !os.SameFile(file, c.file) || !file.ModTime().Equal(c.file.ModTime()) {
		c.file, c.history = file, nil
		if history, err := api.ReadLastUse(c.dir); err == nil && resolve(history.File) == resolve(c.store) {
			c.history = history
		}
	}
	return c.history
}

// resolve follows the symbolic links in path, if it exists.
func resolve(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}
