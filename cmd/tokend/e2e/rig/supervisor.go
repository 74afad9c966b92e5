package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// exited is the message that a Supervisor sends itself when its daemon has exited.
const exited = "X_EXITED=1"

// A Supervisor does for one daemon what systemd does: it keeps the listening
// socket open across restarts, reads sd_notify(3) messages, and has a file
// descriptor store with room for one file.
type Supervisor struct {
	// Stored is the file in the store, or nil. A test may replace it while no daemon runs.
	Stored     *os.File
	storedName string

	running  bool // until the exited message has been read
	logPath  string
	listener *os.File
	notify   *net.UnixConn
}

// NewSupervisor listens on socket, and keeps its other files in the same directory.
func NewSupervisor(socket string) (*Supervisor, error) {
	dir := filepath.Dir(socket)
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	defer l.Close()
	s := &Supervisor{logPath: filepath.Join(dir, "supervised.log")}
	if s.listener, err = l.File(); err != nil {
		return nil, err
	}
	if s.notify, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: filepath.Join(dir, "notify")}); err != nil {
		s.listener.Close()
		return nil, err
	}
	return s, nil
}

// Start runs cmd with an empty log, and returns once it has sent READY=1.
func (s *Supervisor) Start(cmd *exec.Cmd) (*Process, error) {
	// Only the shell knows the process id before the daemon runs.
	shell := exec.Command("sh", append([]string{"-c", `LISTEN_PID=$$ exec "$@"`, "sh"}, cmd.Args...)...)
	names := []string{"tokend.socket"}
	shell.ExtraFiles = []*os.File{s.listener}
	if s.Stored != nil {
		names, shell.ExtraFiles = append(names, s.storedName), append(shell.ExtraFiles, s.Stored)
	}
	shell.Env = append(cmd.Environ(), "NOTIFY_SOCKET="+s.notify.LocalAddr().String(),
		fmt.Sprint("LISTEN_FDS=", len(names)), "LISTEN_FDNAMES="+strings.Join(names, ":"))
	if err := os.WriteFile(s.logPath, nil, 0o600); err != nil {
		return nil, err
	}
	p, err := Start(shell, s.logPath)
	if err != nil {
		return nil, err
	}
	s.running = true
	go func() {
		// Messages arrive in order, so this one comes after all of the daemon's.
		_ = p.Wait()
		if conn, err := net.Dial("unixgram", s.notify.LocalAddr().String()); err == nil {
			conn.Write([]byte(exited))
			conn.Close()
		}
	}()
	if err := s.readUntil("READY=1"); err != nil {
		return nil, errors.Join(err, s.Stop(p))
	}
	return p, nil
}

// Stop ends p, and handles the messages that it sent as it stopped.
func (s *Supervisor) Stop(p *Process) error {
	err := p.Stop()
	if s.running {
		err = errors.Join(err, s.readUntil(exited))
	}
	if err != nil {
		return fmt.Errorf("%w\n%s", err, p.Log())
	}
	return nil
}

func (s *Supervisor) readUntil(last string) error {
	if err := s.notify.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	text, control := make([]byte, 4096), make([]byte, syscall.CmsgSpace(4))
	for {
		n, controlLen, _, _, err := s.notify.ReadMsgUnix(text, control)
		if err != nil {
			return fmt.Errorf("waiting for %s: %w", last, err)
		}
		lines := strings.Split(string(text[:n]), "\n")
		s.running = !slices.Contains(lines, exited)
		switch {
		case slices.Contains(lines, last):
			return nil
		case !s.running:
			return fmt.Errorf("the daemon exited before it sent %s", last)
		case slices.Contains(lines, "FDSTOREREMOVE=1") && slices.Contains(lines, "FDNAME="+s.storedName):
			s.Stored.Close()
			s.Stored = nil
		case slices.Contains(lines, "FDSTORE=1"):
			if err := s.store(lines, control[:controlLen]); err != nil {
				return err
			}
		}
	}
}

func (s *Supervisor) store(lines []string, control []byte) error {
	messages, err := syscall.ParseSocketControlMessage(control)
	if err != nil || len(messages) != 1 || s.Stored != nil {
		return errors.New("FDSTORE=1 came without a file, or while the store was full")
	}
	fds, err := syscall.ParseUnixRights(&messages[0])
	if err != nil {
		return err
	}
	s.storedName = "stored"
	for _, line := range lines {
		if name, ok := strings.CutPrefix(line, "FDNAME="); ok {
			s.storedName = name
		}
	}
	s.Stored = os.NewFile(uintptr(fds[0]), s.storedName)
	return nil
}

// Close closes the sockets and empties the store.
func (s *Supervisor) Close() {
	s.listener.Close()
	s.notify.Close()
	s.Stored.Close() // fails harmlessly if it is nil
}
