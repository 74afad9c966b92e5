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
)

const (
	lockTimeout = 10 * time.Second
	lockRetry   = 2 * time.Millisecond

	// Whoever can open the lock file can hold it, so only the owner may.
	lockMode = 0o600
	// A planted symlink or FIFO must neither redirect nor block a writer that is root.
	lockFlags = os.O_RDONLY | syscall.O_NOFOLLOW | syscall.O_NONBLOCK
)

// acquire takes the writers' lock of target. The lock file is never removed:
// two writers could then hold two files of one name.
func acquire(ctx context.Context, target string) (*flock.Flock, error) {
	path := target + ".lock"
	if err := prepareLock(path, target); err != nil {
		return nil, fmt.Errorf("cannot use the lock file: %w", err)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, lockTimeout, fmt.Errorf("another writer has held it for %v", lockTimeout))
	defer cancel()

	lock := flock.New(path, flock.SetFlag(lockFlags))
	if _, err := lock.TryLockContext(ctx, lockRetry); err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, fmt.Errorf("cannot lock %s: %w", path, err)
	}
	return lock, nil
}

// prepareLock creates the lock file and hands it to the target's owner, whom a
// lock file of root's would shut out.
func prepareLock(path, target string) error {
	f, err := os.OpenFile(path, lockFlags|os.O_CREATE, lockMode)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	// Through a hard link, the chown below would give some other file away.
	if !info.Mode().IsRegular() || stat(info).Nlink != 1 {
		return fmt.Errorf("%s is not a regular file with one name", path)
	}
	if info.Mode().Perm() != lockMode {
		if err := f.Chmod(lockMode); err != nil {
			return err
		}
	}
	owner, err := os.Stat(target)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return copyOwner(f, owner)
}
