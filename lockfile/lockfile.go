// Package lockfile changes a file safely among several writers: one at a time,
// atomically and durably.
//
// A writer resolves symlinks, holds flock(2) on TARGET.lock, reads the target,
// writes and syncs a temporary file next to it, and renames that into place.
// Readers take no lock and see the old file or the new one, whenever a writer
// dies. Update is safe to call from many goroutines and processes.
package lockfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// ErrChanged reports that something which ignores the flock changed the file
// during an update. Its change stands and the update was not made.
var ErrChanged = errors.New("another program changed the file meanwhile")

// ErrNotSynced reports that the file was replaced, and readers see the new one,
// but syncing its directory failed.
var ErrNotSynced = errors.New("a crash could undo that")

// Update replaces the file at path with the bytes that change returns. Nil
// bytes or an error leave the file as it is.
//
// change runs under the flock. It gets the file open for reading, or nil if there
// is none, and must not keep it. The owner, group, mode and ACL survive; a new
// file has mode 0640. If path is a symlink it stays one. Update waits for the
// flock until ctx is done, or one holder has kept it for ten seconds.
//
// Only root and the file's owner can update it, since nobody else could keep
// its owner.
func Update(ctx context.Context, path string, change func(current *os.File) ([]byte, error)) error {
	return Rewrite(ctx, path, func(current *os.File) (io.WriterTo, error) {
		data, err := change(current)
		if data == nil {
			return nil, err
		}
		return bytes.NewReader(data), err
	})
}

// Rewrite is [Update] for content that is too large to hold in one slice.
func Rewrite(ctx context.Context, path string, change func(current *os.File) (io.WriterTo, error)) error {
	target, err := Resolve(path)
	if err != nil {
		return err
	}
	info, err := inspect(path)
	if err != nil {
		return err
	}
	lock, err := acquire(ctx, target, info)
	if err != nil {
		return err
	}
	defer lock.Close()

	// Only the flock's holder has a temporary file, so one found now is a dead writer's.
	if err := os.Remove(target + tempSuffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	current, err := openVersion(target)
	if err != nil {
		return err
	}
	if current.file != nil {
		defer current.file.Close()
	}
	data, err := change(current.file)
	if err != nil || data == nil {
		return err
	}
	return replace(target, current.file, data, func() error { return current.checkUnchanged(path, target) })
}

// inspect refuses what cannot be updated, before a lock file is made for it.
// It returns nil and no error for a file that does not exist.
func inspect(path string) (fs.FileInfo, error) {
	// The kernel follows path here, so fs.protected_symlinks applies.
	info, err := os.Stat(path)
	switch me := os.Geteuid(); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case me != 0 && me != int(stat(info).Uid):
		return nil, fmt.Errorf("%s: %w: only root and its owner, uid %d, can change it",
			path, fs.ErrPermission, stat(info).Uid)
	}
	return info, nil
}

// Resolve follows symlinks to the file that path names, which need not exist.
func Resolve(path string) (string, error) {
	if path == "" {
		return "", errors.New("the file's path is empty")
	}
	const maxLinks = 40 // the kernel's own limit
	for range maxLinks {
		// Split, unlike Dir, leaves "link/.." for EvalSymlinks to resolve.
		dir, name := filepath.Split(path)
		dir, err := filepath.EvalSymlinks(dir + ".")
		if err != nil {
			return "", fmt.Errorf("cannot open the directory of %s: %w", path, err)
		}
		path = filepath.Join(dir, name)
		link, err := os.Readlink(path)
		switch {
		case errors.Is(err, syscall.EINVAL), errors.Is(err, fs.ErrNotExist):
			return path, nil
		case err != nil:
			return "", err
		case filepath.IsAbs(link):
			path = link
		default:
			path = dir + "/" + link
		}
	}
	return "", fmt.Errorf("%s: %w", path, syscall.ELOOP)
}

func stat(info fs.FileInfo) *syscall.Stat_t { return info.Sys().(*syscall.Stat_t) }

// SamePath reports whether two paths lead to one name in one directory. It
// does not compare the files, since every edit puts a new one there.
func SamePath(a, b string) bool {
	split := func(path string) (fs.FileInfo, string) {
		if resolved, err := Resolve(path); err == nil {
			path = resolved
		}
		dir, _ := os.Stat(filepath.Dir(path)) // nil is the same as nothing
		return dir, filepath.Base(path)
	}
	dirA, nameA := split(a)
	dirB, nameB := split(b)
	return a == b || nameA == nameB && os.SameFile(dirA, dirB)
}
