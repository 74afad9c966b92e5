// Package rig runs real programs on scratch sockets, for the tests and the
// benchmark. It signals only processes that it started, and the kernel kills
// them if the program that started them dies first.
package rig

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// timeout bounds every wait for a program to start or stop.
const timeout = 30 * time.Second

// A Process is a running program whose output goes to a file.
type Process struct {
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
	err     error // set before exited is closed
}

// Start runs cmd in a process group of its own and appends its output to logPath.
func Start(cmd *exec.Cmd, logPath string) (*Process, error) {
	log, err := os.OpenFile(logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{cmd: cmd, logPath: logPath, exited: make(chan struct{})}
	go func() {
		p.err = cmd.Wait()
		close(p.exited)
	}()
	return p, nil
}

// Pid returns the process id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Signal sends sig to the process.
func (p *Process) Signal(sig os.Signal) error { return p.cmd.Process.Signal(sig) }

// Log returns what the process has printed so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logPath)
	if err != nil {
		return err.Error()
	}
	return string(text)
}

// WaitListening returns once address accepts a connection. It fails, with the
// log, if the process exits first or takes too long.
func (p *Process) WaitListening(network, address string) error {
	deadline := time.After(timeout)
	for {
		conn, err := net.Dial(network, address)
		if err == nil {
			return conn.Close()
		}
		select {
		case <-p.exited:
			return fmt.Errorf("%s exited (%v) before it listened:\n%s", p.cmd.Path, p.err, p.Log())
		case <-deadline:
			return fmt.Errorf("%s does not listen: %w\n%s", p.cmd.Path, err, p.Log())
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Wait returns how the process ended, once it has.
func (p *Process) Wait() error {
	<-p.exited
	return p.err
}

// Stop sends SIGTERM, then SIGKILL to the whole group if that is not enough,
// and returns how the process ended. It may be called more than once.
func (p *Process) Stop() error {
	_ = p.Signal(syscall.SIGTERM) // fails only if the process is gone
	select {
	case <-p.exited:
	case <-time.After(timeout):
		_ = syscall.Kill(-p.Pid(), syscall.SIGKILL)
		<-p.exited
	}
	return p.err
}

// FreePort returns a loopback address that nothing listened on a moment ago.
func FreePort() (string, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return l.Addr().String(), l.Close()
}
