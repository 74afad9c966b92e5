package lockfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sys/unix"
)

const (
	lockSuffix  = ".lock"
	lockTimeout = 10 * time.Second // for one holder; a queue may take longer
	lockRetry   = 2 * time.Millisecond
	// progressInterval is how often a waiter looks whether the flock has changed hands.
	progressInterval = 250 * time.Millisecond

	// Whoever can open the lock file can hold it, so only the owner may.
	lockMode = 0o600
	// A planted symlink or FIFO must neither redirect nor block a writer that is root.
	lockFlags = os.O_RDONLY | syscall.O_NOFOLLOW | syscall.O_NONBLOCK
)

var errNotALock = errors.New("it is not an empty regular file with one name; find out who put it there, then remove it")

// acquire takes the flock of target. The lock file is never removed: two
// writers could then hold two files of one name.
func acquire(ctx context.Context, target string, info fs.FileInfo) (*flock.Flock, error) {
	path := target + lockSuffix
	if err := prepareLock(path, info); err != nil {
		return nil, explainLock(path, err)
	}
	lock := flock.New(path, flock.SetFlag(lockFlags))
	seen, since := progressOf(target), time.Now()
	for {
		attempt, cancel := context.WithTimeout(ctx, progressInterval)
		_, err := lock.TryLockContext(attempt, lockRetry)
		cancel()
		if now := progressOf(target); now != seen {
			seen, since = now, time.Now()
		}
		switch {
		case err == nil:
			// This tells the waiters that the flock has a new holder. If it fails, they only wait less long.
			_ = unix.UtimesNanoAt(unix.AT_FDCWD, path, nil, unix.AT_SYMLINK_NOFOLLOW)
			return lock, nil
		case ctx.Err() != nil:
			err = context.Cause(ctx)
		case !errors.Is(err, context.DeadlineExceeded):
		case time.Since(since) < lockTimeout:
			continue
		default:
			err = fmt.Errorf("another writer has held it for %v", lockTimeout)
		}
		return nil, fmt.Errorf("cannot lock %s: %w", path, err)
	}
}

// progress changes when the flock changes hands. Each holder touches the lock
// file, and one that does not know this rule still replaces the target.
type progress struct {
	lockTouched unix.Timespec
	targetInode uint64
	targetBorn  unix.StatxTimestamp // since inode numbers are reused
}

func progressOf(target string) progress {
	var (
		lock unix.Stat_t
		file unix.Statx_t
	)
	// A file that is missing counts as zeros.
	_ = unix.Lstat(target+lockSuffix, &lock)
	_ = unix.Statx(unix.AT_FDCWD, target, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_INO|unix.STATX_BTIME, &file)
	return progress{lock.Mtim, file.Ino, file.Btime}
}

// prepareLock creates the lock file and hands it to the owner of the target,
// whom anyone else's lock file would shut out. A nil target is a missing one.
func prepareLock(path string, target fs.FileInfo) error {
	f, err := os.OpenFile(path, lockFlags|os.O_CREATE, lockMode)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !looksLikeLockFile(info) {
		return errNotALock
	}
	if info.Mode().Perm() != lockMode {
		if err := f.Chmod(lockMode); err != nil {
			return err
		}
	}
	if target == nil {
		return nil
	}
	if err := copyOwner(f, target); err != nil && stat(info).Uid != stat(target).Uid {
		return err
	}
	return nil // at this mode the group means nothing, and the owner may not be in it
}

// looksLikeLockFile keeps a hard link at the lock's path from making a writer chown some other file.
func looksLikeLockFile(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && info.Size() == 0 && stat(info).Nlink == 1
}

// explainLock finds the cause behind an error of prepareLock.
func explainLock(path string, err error) error {
	info, statErr := os.Lstat(path)
	switch me := os.Geteuid(); {
	case statErr != nil:
		return fmt.Errorf("cannot create the lock file: %w", err)
	case !looksLikeLockFile(info):
		err = errNotALock
	case errors.Is(err, fs.ErrPermission) && int(stat(info).Uid) != me:
		err = fmt.Errorf("%w: it belongs to uid %d; have root chown it to uid %d", fs.ErrPermission, stat(info).Uid, me)
	}
	return fmt.Errorf("cannot use the lock file %s: %w", path, err)
}
