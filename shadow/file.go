package shadow

import (
	"crypto/sha256"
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

	errTooLarge  = errors.New("a file larger than 512 MiB")
	errRewritten = errors.New("the file changed while it was read")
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
	c, err := examine(f)
	if err != nil {
		return nil, err
	}
	return c.parse(&Snapshot{})
}

// content stands for the bytes of an open file. They are streamed and never
// held: a large file is read several times after each edit, and parsed only once.
type content struct {
	file   *os.File
	stamp  stamp
	digest [sha256.Size]byte
}

// examine checks f and reads it through. The checks and the stamp come from the
// descriptor, so they are about the very file that is read.
func examine(f *os.File) (content, error) {
	var before, after unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &before); err != nil {
		return content{}, err
	}
	switch {
	case before.Mode&unix.S_IFMT != unix.S_IFREG:
		return content{}, errors.New("not a regular file")
	case before.Mode&unix.S_IWOTH != 0:
		return content{}, errors.New("the file is world-writable, so anyone could add a token; check it, then chmod o-w")
	case before.Size > maxFileSize:
		return content{}, fmt.Errorf("cannot read %w", errTooLarge)
	}
	hash := sha256.New()
	_, readErr := io.CopyN(hash, io.NewSectionReader(f, 0, before.Size), before.Size)
	if err := unix.Fstat(int(f.Fd()), &after); err != nil {
		return content{}, err
	}
	// Not the ctime: it also moves when a rename replaces f, which leaves f whole.
	if after.Size != before.Size || after.Mtim != before.Mtim {
		return content{}, errRewritten
	}
	if readErr != nil {
		return content{}, readErr
	}
	return content{f, stampOf(&before), [sha256.Size]byte(hash.Sum(nil))}, nil
}

// parse reads the file again. Unless that finds the bytes that were examined,
// what it made of them is dropped, and the error is errRewritten.
func (c content) parse(earlier *Snapshot) (*Snapshot, error) {
	hash := sha256.New()
	stream := io.TeeReader(io.NewSectionReader(c.file, 0, c.stamp.size), hash)
	snapshot, err := parse(stream, c.file, c.digest, earlier)
	if _, err := io.Copy(io.Discard, stream); err != nil || [sha256.Size]byte(hash.Sum(nil)) != c.digest {
		return nil, errRewritten
	}
	return snapshot, err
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
