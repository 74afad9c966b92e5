// Package sidefile names the files that are kept next to a store. None of them holds a secret.
package sidefile

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	"github.com/tokend/tokend/lockfile"
)

// The suffixes that are added to the store's name.
const (
	History     = ".history"      // the record of edits
	HistoryLost = ".history.lost" // exists if an edit could not be recorded, until the history says so

	Settings = ".fleet"     // exists while the host is in a fleet
	Lease    = ".lease"     // until when the host may answer
	Member   = ".member"    // a random id, which outlives leaving so that the host can have its name back
	SyncLock = ".sync.lock" // held by sync for as long as it runs
	Socket   = ".sock"      // on which sync serves the daemon with the fleet's quotas
	Usage    = ".usage"     // the usage of a fleet that the host has left
)

// Path returns the path of one of a store's files. It follows symlinks, also to
// a store that is missing, so that every name of the store leads to the same ones.
func Path(store, suffix string) string {
	if target, err := lockfile.Resolve(store); err == nil { // whoever opens the path meets the error again
		store = target
	}
	return store + suffix
}

// Exists reports true if it cannot tell.
func Exists(store, suffix string) bool {
	_, err := os.Lstat(Path(store, suffix))
	return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENAMETOOLONG)
}
