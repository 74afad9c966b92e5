package shadow

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const maxFileSize = 512 << 20

var (
	// ErrProxmox reports Proxmox Backup Server's file where tokend's own is needed.
	ErrProxmox = errors.New("this is Proxmox Backup Server's format, which does not say who is disabled or expired: " +
		"bring it over with `tokend import`, or serve it as it is with --proxmox-secrets-only")

	errTooLarge = errors.New("a file larger than 512 MiB")
)

// A stamp tells versions of a file apart without reading it. Nobody but root,
// by setting the clock, can put a ctime back.
type stamp struct {
	device, inode uint64
	size          int64
	mtime, ctime  unix.Timespec
}

func stampOf(st *unix.Stat_t) stamp {
	return stamp{uint64(st.Dev), st.Ino, st.Size, st.Mtim, st.Ctim}
}

// Read reads the file at path once. It fails for a file that is missing, empty,
// unreadable, world-writable, not regular or malformed.
func Read(path string) (*Snapshot, error) {
	f, err := open(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	defer f.Close()
	snapshot, err := readSnapshot(f)
	return snapshot, fileError(path, err)
}

// open does not block on a FIFO.
func open(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
}

func readSnapshot(f *os.File) (*Snapshot, error) {
	data, _, err := readBytes(f)
	if err != nil {
		return nil, err
	}
	return Parse(data)
}

// readBytes checks and reads f. The checks and the stamp come from the
// descriptor, so they are about the very file that is read.
func readBytes(f *os.File) ([]byte, stamp, error) {
	var before, after unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &before); err != nil {
		return nil, stamp{}, err
	}
	switch {
	case before.Mode&unix.S_IFMT != unix.S_IFREG:
		return nil, stamp{}, errors.New("not a regular file")
	case before.Mode&unix.S_IWOTH != 0:
		return nil, stamp{}, errors.New("the file is world-writable, so anyone could add a token; check it, then chmod o-w")
	case before.Size > maxFileSize:
		return nil, stamp{}, fmt.Errorf("cannot read %w", errTooLarge)
	}
	data := make([]byte, before.Size)
	_, readErr := io.ReadFull(f, data)
	if err := unix.Fstat(int(f.Fd()), &after); err != nil {
		return nil, stamp{}, err
	}
	// Not the ctime: it also moves when a rename replaces f, which leaves f whole.
	if after.Size != before.Size || after.Mtim != before.Mtim {
		return nil, stamp{}, errors.New("the file changed while it was read")
	}
	return data, stampOf(&before), readErr
}

// fileError names path once, and passes nil on.
func fileError(path string, err error) error {
	if err == nil {
		return nil
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}

// isMountPoint reports whether f is itself mounted, as by `docker run -v FILE`.
func isMountPoint(f *os.File) bool {
	var st unix.Statx_t
	err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, 0, &st)
	return err == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}
