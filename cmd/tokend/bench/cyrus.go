package main

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// startSaslauthd runs Cyrus saslauthd with its cache on. Its backend is an IMAP
// login on loopback, since the local ones read the machine's own accounts. Only
// the first request reaches it.
func (b *bench) startSaslauthd(a account) (socket string, err error) {
	program, err := findPeer("saslauthd", "Debian's sasl2-bin")
	if err != nil {
		return "", err
	}
	imap, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	b.cleanups = append(b.cleanups, func() { imap.Close() })
	go serveLogins(imap, a)

	// It stays in the foreground only with -d, which also logs every request.
	backend := strings.Replace(imap.Addr().String(), ":", "/", 1)
	if err := exec.Command(program, "-c", "-a", "rimap", "-O", backend, "-m", b.dir).Run(); err != nil {
		return "", fmt.Errorf("starting saslauthd: %w", err)
	}
	text, err := os.ReadFile(b.dir + "/saslauthd.pid")
	pid, parseErr := strconv.Atoi(strings.TrimSpace(string(text)))
	if err = errors.Join(err, parseErr); err != nil || pid <= 1 {
		return "", fmt.Errorf("saslauthd gives no process id: %v", err)
	}
	b.cleanups = append(b.cleanups, func() { _ = syscall.Kill(pid, syscall.SIGTERM) }) // it ends its children
	socket = b.dir + "/mux"
	for deadline := time.Now().Add(drainPatience); ; time.Sleep(10 * time.Millisecond) {
		if _, err = saslLoad(socket, 1, a.forged(), "NO").once(); err == nil || time.Now().After(deadline) {
			return socket, err
		}
	}
}

// serveLogins speaks as much IMAP as saslauthd needs, until l is closed.
func serveLogins(l net.Listener, a account) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			fmt.Fprint(conn, "* OK\r\n")
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				tag, command, _ := strings.Cut(lines.Text(), " ")
				verdict := "NO"
				if command == "LOGOUT" || command == fmt.Sprintf("LOGIN %q %q", a.id, a.secret) {
					verdict = "OK"
				}
				fmt.Fprintf(conn, "%s %s done\r\n", tag, verdict)
			}
		}()
	}
}
