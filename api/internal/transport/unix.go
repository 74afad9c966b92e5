package transport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync"
	"syscall"
)

const maxSocketPath = 107

// ListenUnix makes a socket that is at no moment more open than mode and group allow.
func ListenUnix(path string, mode fs.FileMode, group string) (net.Listener, error) {
	switch {
	case strings.HasPrefix(path, "@"):
		return nil, errors.New("an abstract socket has no permissions, so anyone could ask; give a path")
	case len(path) > maxSocketPath:
		return nil, fmt.Errorf("a socket's path cannot be longer than %d bytes", maxSocketPath)
	}
	gid, err := groupID(group)
	if err != nil {
		return nil, err
	}
	if err := removeStale(path); err != nil {
		return nil, err
	}
	// Linux gives the file the mode that the socket has before it is bound.
	private := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return cmp.Or(controlErr, err)
	}}
	l, err := private.Listen(context.Background(), "unix", path)
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return nil, opErr.Err // the caller names the path
	} else if err != nil {
		return nil, err
	}
	file, err := os.Lstat(path)
	if err == nil && gid >= 0 {
		err = os.Lchown(path, -1, gid)
	}
	if err == nil {
		err = os.Chmod(path, mode)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	l.(*net.UnixListener).SetUnlinkOnClose(false)
	return &ownSocket{UnixListener: l.(*net.UnixListener), path: path, file: file}, nil
}

// groupID returns -1 for no group.
func groupID(group string) (int, error) {
	if group == "" {
		return -1, nil
	}
	if gid, err := strconv.Atoi(group); err == nil && gid >= 0 {
		return gid, nil
	}
	found, err := user.LookupGroup(group)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(found.Gid)
}

// removeStale removes a socket that nothing listens on, and nothing else.
func removeStale(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return errors.New("it exists and is not a socket")
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		conn.Close()
		return errors.New("another daemon is already listening there")
	}
	if !errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("it may be in use: %w", err)
	}
	return os.Remove(path)
}

// An ownSocket removes its file when it is closed, unless another has taken the path.
type ownSocket struct {
	*net.UnixListener
	path   string
	file   fs.FileInfo
	remove sync.Once
}

func (s *ownSocket) Close() error {
	s.remove.Do(func() {
		if now, err := os.Lstat(s.path); err == nil && os.SameFile(now, s.file) {
			os.Remove(s.path) // if this fails, the next start finds it stale
		}
	})
	return s.UnixListener.Close()
}
