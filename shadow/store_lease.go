package shadow

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/shadow/internal/leasefile"
)

// A lease lets a host of a fleet answer from its mirror for a while. While there
// is a lease file next to the store, or the mirror says that its fleet has
// leases, a Store answers only under a valid one.

// A loadedLease is the outcome of reading a lease once. It never changes.
type loadedLease struct {
	leasefile.Stored
	err  error
	stat fileStat
	// file stays open so that its inode number is not reused. A lease is only ever
	// replaced by a rename, so an unchanged stat then proves an unchanged lease.
	file *os.File
}

func readLease(path string) *loadedLease {
	l := new(loadedLease)
	if l.file, l.err = open(path); l.err == nil {
		l.stat, l.err = checkFile(l.file)
	}
	strict := json.RejectUnknownMembers(true)
	if l.err == nil && json.UnmarshalRead(io.LimitReader(l.file, 4<<10), &l.Stored, strict) != nil {
		l.err = errors.New("it is damaged")
	}
	l.err = fileError(path, l.err)
	return l
}

// isAt reports whether l is still the lease at path.
func (l *loadedLease) isAt(path string) bool {
	stat, err := statPath(path)
	return l != nil && l.err == nil && err == nil && stat == l.stat
}

// timeLeft returns for how much longer the lease lets a host answer from snapshot, or why it does not.
func (l *loadedLease) timeLeft(snapshot *Snapshot) (time.Duration, error) {
	boot, bootErr := leasefile.BootID()
	left := time.Duration(l.Deadline) - leasefile.BootTime()
	var cause error
	switch mirror := snapshot.mirror; {
	case errors.Is(l.err, fs.ErrNotExist) && mirror.Lease == 0:
		return 0, nil // the host has left its fleet
	case l.err != nil || bootErr != nil:
		cause = cmp.Or(l.err, bootErr)
	case mirror.Fleet != l.Fleet || mirror.Fleet == "":
		cause = errors.New("the store is not a mirror of the fleet that this host joined")
	case l.Boot != boot:
		cause = errors.New("it dates from before the last reboot")
	case mirror.Sequence < l.Floor:
		cause = errors.New("the store is an older mirror than this host has confirmed")
	case left <= 0:
		cause = errors.New("it has run out")
	default:
		return left, nil
	}
	// Not %w: a missing lease must not pass for a missing store.
	return 0, fmt.Errorf("this host has no valid lease from its fleet: %v; "+
		"see that `tokend sync` runs and reaches etcd", cause)
}
