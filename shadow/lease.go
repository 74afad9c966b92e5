package shadow

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// A Lease lets a host answer from its mirror for a while. It is kept in a file
// next to the store. While that file exists, or the mirror says that its fleet
// has leases, a [Store] answers only under a lease that is valid.
type Lease struct {
	Fleet    string        // the id that the mirror must have
	Floor    uint64        // the lowest sequence number that it may have
	Deadline time.Duration // by the clock of [BootTime], in this boot
}

type storedLease struct {
	Boot     string `json:"boot"`
	Fleet    string `json:"fleet"`
	Floor    uint64 `json:"floor"`
	Deadline int64  `json:"deadline_ns"`
}

// BootTime returns the time since the machine started. Unlike Go's monotonic
// clock it counts a suspend, and unlike the wall clock it cannot be set.
func BootTime() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic("shadow: cannot read CLOCK_BOOTTIME: " + err.Error()) // every kernel that Go supports has it
	}
	return time.Duration(now.Nano())
}

var bootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
})

// WriteLease replaces the lease of the store at path. Only one caller at a time
// may write a store's lease. The file is not synced, since no lease is valid
// after a reboot; the next write of the store makes its existence durable.
func WriteLease(path string, lease Lease) error {
	boot, err := bootID()
	if err != nil {
		return err
	}
	text, err := json.Marshal(storedLease{boot, lease.Fleet, lease.Floor, int64(lease.Deadline)})
	if err != nil {
		return err
	}
	target := sidefile.Path(path, sidefile.Lease)
	temp := target + ".tokend-tmp"
	os.Remove(temp) // a dead writer's; if it stays, creating it fails
	f, err := os.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(append(text, '\n'))
	// It holds no secret, and whoever reads the store must be able to read it.
	if err := errors.Join(err, f.Chmod(0o644), f.Close()); err != nil {
		return err
	}
	return os.Rename(temp, target)
}

// RemoveLease removes the lease of the store at path, if it has one.
func RemoveLease(path string) error {
	if err := os.Remove(sidefile.Path(path, sidefile.Lease)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// A leaseFile is the outcome of reading a lease once. It never changes.
type leaseFile struct {
	storedLease
	err  error
	stat fileStat
	// file stays open so that its inode number is not reused. A lease is only ever
	// replaced by a rename, so an unchanged stat then proves an unchanged lease.
	file *os.File
}

func readLease(path string) *leaseFile {
	l := new(leaseFile)
	if l.file, l.err = open(path); l.err == nil {
		l.stat, l.err = checkFile(l.file)
	}
	if l.err == nil && json.UnmarshalRead(io.LimitReader(l.file, 4<<10), &l.storedLease, json.RejectUnknownMembers(true)) != nil {
		l.err = errors.New("it is damaged")
	}
	l.err = fileError(path, l.err)
	return l
}

// isAt reports whether l is still the lease at path.
func (l *leaseFile) isAt(path string) bool {
	var st unix.Stat_t
	return l != nil && l.err == nil && unix.Stat(path, &st) == nil && fileStatOf(&st) == l.stat
}

// timeLeft returns for how much longer the lease lets a host answer from snapshot, or why it does not.
func (l *leaseFile) timeLeft(snapshot *Snapshot) (time.Duration, error) {
	boot, bootErr := bootID()
	left := time.Duration(l.Deadline) - BootTime()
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
	return 0, fmt.Errorf("this host has no valid lease from its fleet: %v; see that `tokend sync` runs and reaches etcd", cause)
}
