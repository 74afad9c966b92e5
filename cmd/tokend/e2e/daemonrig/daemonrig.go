// Package daemonrig fills a daemon's store and checks its replies. The tests of
// package api use it on a server in their own process, and e2e/daemon on the binary.
package daemonrig

import (
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// A Daemon is a host with a store.
type Daemon struct{ *rig.Host }

// New gives a host an empty store.
func New(h *rig.Host) *Daemon {
	_, err := shadow.Init(h.T.Context(), h.File)
	rig.Must(h.T, err)
	return &Daemon{h}
}

// Edit changes the store.
func (d *Daemon) Edit(change func(*shadow.Draft) error) {
	d.T.Helper()
	rig.Must(d.T, shadow.Edit(d.T.Context(), d.File, change))
}

// Put stores token with a chosen secret, or with a generated one if that is empty, and returns it.
func (d *Daemon) Put(token shadow.Token, text string) string {
	d.T.Helper()
	if text == "" {
		text = string(secret.Generate())
	}
	var err error
	token.Current, err = shadow.NewCredential([]byte(text), shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1})
	rig.Must(d.T, err)
	d.Edit(func(draft *shadow.Draft) error {
		_, err := draft.Put(token)
		return err
	})
	return text
}

// Create stores a generated token, and returns it.
func (d *Daemon) Create(id string, scopes ...string) string {
	d.T.Helper()
	return d.Put(shadow.Token{ID: id, Scopes: scopes}, "")
}

// Expect makes a request on a connection of its own and checks the status.
func (d *Daemon) Expect(status int, request string) rig.Reply {
	d.T.Helper()
	c := d.Dial(d.Socket)
	defer c.Close()
	return d.ExpectOn(c, status, request)
}

// ExpectOn is [Daemon.Expect] on c.
func (d *Daemon) ExpectOn(c *rig.Conn, status int, request string) rig.Reply {
	d.T.Helper()
	reply, err := c.Ask(request)
	if err != nil {
		d.T.Fatalf("%.200q: %v", request, err)
	}
	if reply.Status != status {
		d.T.Errorf("%.200q: got %d %s, want %d", request, reply.Status, reply.Body, status)
	}
	return reply
}

// ExpectProblem checks that a request is rejected with an error that holds cause.
func (d *Daemon) ExpectProblem(status int, cause, request string) {
	d.T.Helper()
	reply := d.Expect(status, request)
	var problem struct{ Error string }
	if json.Unmarshal([]byte(reply.Body), &problem) != nil || !strings.Contains(problem.Error, cause) {
		d.T.Errorf("%.200q: got %q, want an error with %q", request, reply.Body, cause)
	}
	if id := reply.Header.Get("X-Token-Id"); id != "" {
		d.T.Errorf("%.200q: a rejection names %q", request, id)
	}
}

// ExpectClosed checks that the daemon has ended c.
func (d *Daemon) ExpectClosed(c *rig.Conn) {
	d.T.Helper()
	if reply, err := c.Receive(); !errors.Is(err, io.EOF) {
		d.T.Errorf("got %v, %v, want the end of the connection", reply, err)
	}
}

// Status returns what /v1/status says.
func (d *Daemon) Status() (status client.Status) {
	d.T.Helper()
	rig.Must(d.T, json.Unmarshal([]byte(d.Expect(200, rig.Request("GET /v1/status")).Body), &status))
	return status
}

// Log returns what the daemon has logged.
func (d *Daemon) Log() string {
	d.T.Helper()
	text, err := os.ReadFile(filepath.Join(d.Dir, "tokend.log"))
	rig.Must(d.T, err)
	return string(text)
}

// AwaitLog waits until the log holds text.
func (d *Daemon) AwaitLog(text string) {
	d.T.Helper()
	rig.Eventually(d.T, text, func() bool { return strings.Contains(d.Log(), text) })
}

// Costs checks how many hashes do takes.
func (d *Daemon) Costs(hashes uint64, what string, do func()) {
	d.T.Helper()
	before := d.Status().Hashes
	do()
	if got := d.Status().Hashes - before; got != hashes {
		d.T.Errorf("%s cost %d hashes, want %d", what, got, hashes)
	}
}

// Asks returns a function that presents each secret that many times.
func (d *Daemon) Asks(times, status int, secrets ...string) func() {
	return func() {
		c := d.Dial(d.Socket)
		defer c.Close()
		for _, secret := range secrets {
			for range times {
				d.ExpectOn(c, status, Auth(secret))
			}
		}
	}
}

// Bearer returns an Authorization header.
func Bearer(secret string) string { return "Authorization: Bearer " + secret }

// Auth returns a request of /v1/auth.
func Auth(secret string) string { return rig.Request("GET /v1/auth", Bearer(secret)) }

// Basic returns an Authorization header for NAME:PASSWORD.
func Basic(pair string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(pair))
}

// Forge returns a well-formed token with the KEY of token and another secret.
func Forge(token string) string {
	const digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	text, check := token[:17]+string(secret.Generate()[17:60]), ""
	for sum := crc32.ChecksumIEEE([]byte(text)); len(check) < 6; sum /= 62 {
		check = string(digits[sum%62]) + check
	}
	return text + check
}

// Counted encodes fields as saslauthd's protocol does.
func Counted(fields ...string) string {
	var text []byte
	for _, field := range fields {
		text = append(binary.BigEndian.AppendUint16(text, uint16(len(field))), field...)
	}
	return string(text)
}

// ExchangeAll sends text, half-closes, and returns every byte that comes back.
func ExchangeAll(t *testing.T, socket, text string) string {
	t.Helper()
	c, err := rig.Dial("unix", socket)
	rig.Must(t, err)
	defer c.Close()
	rig.Must(t, c.Send(text))
	rig.Must(t, c.Conn.(*net.UnixConn).CloseWrite())
	reply, _ := io.ReadAll(c) // a reset after the reply loses nothing
	return string(reply)
}
