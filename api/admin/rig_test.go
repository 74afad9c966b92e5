package admin_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/verifycache"
)

// issuerID lies under the issuer's own prefix, where it could try to change itself.
const issuerID = "cust-shop"

// A fixture is a server on a real socket and a real file, which has one issuer:
// of the prefix "cust-" and the scopes read and write.
type fixture struct {
	t        *testing.T
	file     string
	config   admin.Config
	token    string // the issuer's
	backend  *hookedBackend
	verifier *verifycache.Verifier // stands for the daemon
	log      *logBuffer
	server   *admin.Server
	stop     func() error
}

func newFixture(t *testing.T, configure ...func(*admin.Config)) *fixture {
	t.Helper()
	dir, err := os.MkdirTemp("", "tokend") // t.TempDir can be too long for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	f := &fixture{t: t, file: filepath.Join(dir, "token.shadow"), log: new(logBuffer)}
	f.token = f.add(shadow.Token{ID: issuerID, Issues: shopIssuer()})
	f.backend = &hookedBackend{Backend: manage.File(f.file)}
	f.config = admin.Config{Socket: filepath.Join(dir, "admin.sock"), StateDir: dir, Logger: slog.New(slog.NewTextHandler(f.log, nil))}
	for _, change := range configure {
		change(&f.config)
	}

	store, err := shadow.Open(f.file, shadow.Options{})
	must(t, err)
	t.Cleanup(func() { store.Close() })
	f.verifier = verifycache.New(store, verifycache.Options{})
	f.server, err = admin.Listen(store, f.backend, f.config)
	must(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- f.server.Serve(ctx) }()
	f.stop = sync.OnceValue(func() error { cancel(); return <-served })
	t.Cleanup(func() { must(t, f.stop()) })
	return f
}

func shopIssuer() *shadow.Issuer {
	return &shadow.Issuer{Prefix: "cust-", Scopes: []string{"read", "write"}}
}

func newSecret(t *testing.T) (string, shadow.Credential) {
	secret := shadow.GenerateToken()
	credential, err := shadow.NewSHA256Credential(secret)
	must(t, err)
	return string(secret), credential
}

// add stores a token as an operator would, and returns its secret.
func (f *fixture) add(token shadow.Token) (secret string) {
	f.t.Helper()
	secret, token.Current = newSecret(f.t)
	must(f.t, shadow.NewEditor(f.file).EditOrCreate(f.t.Context(), func(d *shadow.Draft) error {
		_, err := d.Put(token)
		return err
	}))
	return secret
}

// change edits a token as an operator would.
func (f *fixture) change(id string, change func(*shadow.Token)) {
	f.t.Helper()
	must(f.t, shadow.Edit(f.t.Context(), f.file, changing(id, change)))
}

func changing(id string, change func(*shadow.Token)) func(*shadow.Draft) error {
	return func(d *shadow.Draft) error {
		token, err := d.Get(id)
		if err != nil {
			return err
		}
		change(&token)
		_, err = d.Put(token)
		return err
	}
}

func (f *fixture) stored() string {
	f.t.Helper()
	text, err := os.ReadFile(f.file)
	must(f.t, err)
	return string(text)
}

func (f *fixture) wantVerdict(want verifycache.Reason, secret string, scopes ...string) {
	f.t.Helper()
	r := verifycache.Request{Secret: []byte(secret), Scopes: scopes, Prefix: "cust-"}
	if got := f.verifier.Check(f.t.Context(), r).Reason; got != want {
		f.t.Errorf("the verdict is %s, want %s", got, want)
	}
}

// A response is a reply that has been read to its end.
type response struct {
	status int
	header http.Header
	body   string
}

// field returns a member of the body: a string's text, or any other value's JSON.
func (r response) field(name string) string {
	var members map[string]json.RawMessage
	var text string
	if json.Unmarshal([]byte(r.body), &members) != nil || string(members[name]) == "null" || json.Unmarshal(members[name], &text) != nil {
		return string(members[name])
	}
	return text
}

// request returns the text of a request. Its line is a method and a target,
// which go out exactly as they are written.
func request(token, line, body string, headers ...string) string {
	head := append([]string{line + " HTTP/1.1", "Host: tokend", "Authorization: Bearer " + token}, headers...)
	return fmt.Sprintf("%s\r\nContent-Length: %d\r\n\r\n%s", strings.Join(head, "\r\n"), len(body), body)
}

// call makes a request as the issuer.
func (f *fixture) call(line, body string, headers ...string) response {
	f.t.Helper()
	return f.exchange(request(f.token, line, body, headers...))
}

// want is call for a reply that must have that status.
func (f *fixture) want(status int, line, body string, headers ...string) response {
	f.t.Helper()
	r := f.call(line, body, headers...)
	if r.status != status {
		f.t.Fatalf("%s %s: got %d %s, want %d", line, body, r.status, r.body, status)
	}
	return r
}

func (f *fixture) exchange(text string) response {
	f.t.Helper()
	return f.receive(f.send(text))
}

// send begins a request on a connection of its own.
func (f *fixture) send(text string) net.Conn {
	f.t.Helper()
	conn, err := net.Dial("unix", f.config.Socket)
	must(f.t, err)
	must(f.t, conn.SetDeadline(time.Now().Add(2*time.Minute)))
	_, _ = io.WriteString(conn, text) // a refusal can cut it short
	return conn
}

func (f *fixture) receive(conn net.Conn) response {
	f.t.Helper()
	defer conn.Close()
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	must(f.t, err)
	body, err := io.ReadAll(resp.Body)
	must(f.t, err)
	return response{resp.StatusCode, resp.Header, string(body)}
}

// overtake sends a request while an operator holds the file lock. The operator's
// change is made once that request has been verified and waits for the lock.
func (f *fixture) overtake(text string, change func(*shadow.Draft) error) response {
	f.t.Helper()
	waiting := make(chan struct{}, 1)
	defer f.backend.hook(func(_ context.Context, edit func() error) error {
		waiting <- struct{}{}
		return edit()
	})()
	var conn net.Conn
	must(f.t, shadow.Edit(f.t.Context(), f.file, func(d *shadow.Draft) error {
		conn = f.send(text)
		await(f.t, waiting)
		return change(d)
	}))
	return f.receive(conn)
}

// A hookedBackend is the file, with a way to act before and after its edits.
type hookedBackend struct {
	manage.Backend
	around atomic.Pointer[editHook]
}

type editHook func(ctx context.Context, edit func() error) error

func (b *hookedBackend) hook(around editHook) (remove func()) {
	b.around.Store(&around)
	return func() { b.around.Store(nil) }
}

func (b *hookedBackend) Edit(ctx context.Context, o manage.EditOptions, change func(*shadow.Draft) error) error {
	edit := func() error { return b.Backend.Edit(ctx, o, change) }
	if around := b.around.Load(); around != nil {
		return (*around)(ctx, edit)
	}
	return edit()
}

// failAfter has every edit that is stored end with err, as a fleet's or a disk's can.
func (b *hookedBackend) failAfter(err error) (remove func()) {
	return b.hook(func(_ context.Context, edit func() error) error {
		if err := edit(); err != nil {
			return err
		}
		return err
	})
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

// lines returns those that hold part.
func (b *logBuffer) lines(part string) (lines []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for line := range strings.Lines(b.text.String()) {
		if strings.Contains(line, part) {
			lines = append(lines, line)
		}
	}
	return lines
}

func await(t *testing.T, event <-chan struct{}) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(time.Minute):
		t.Fatal("the request did not reach the store")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
