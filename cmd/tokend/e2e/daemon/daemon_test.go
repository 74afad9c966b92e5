package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
	"github.com/tokend/tokend/shadow"
)

func TestMain(m *testing.M) { rig.Main(m) }

var (
	must    = rig.Must
	request = rig.Request

	cheap = shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1}
)

// A daemon is a server on a scratch socket: in the test's own process, where the
// race detector sees it, or the real binary.
type daemon struct {
	*rig.Sandbox
	t      *testing.T
	server *api.Server // nil for the real binary
}

func newDaemon(t *testing.T) *daemon {
	d := &daemon{Sandbox: rig.TestSandbox(t), t: t}
	_, err := shadow.Init(t.Context(), d.File)
	must(t, err)
	return d
}

// listen opens the sockets in this process.
func (d *daemon) listen(config api.Config) (*api.Server, error) {
	log, err := os.OpenFile(filepath.Join(d.Dir, "tokend.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	must(d.t, err)
	d.t.Cleanup(func() { log.Close() })
	config.Socket, config.Logger = d.Socket, slog.New(slog.NewTextHandler(log, nil))
	store, err := shadow.Open(d.File, shadow.Options{Logger: config.Logger})
	must(d.t, err)
	d.t.Cleanup(func() { store.Close() })
	return api.Listen(store, config)
}

// serve runs the server in this process until stop is called or the test ends.
func (d *daemon) serve(config api.Config) (stop func()) {
	d.t.Helper()
	server, err := d.listen(config)
	must(d.t, err)
	d.server = server
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(ctx)
		close(served)
	}()
	stop = func() {
		cancel()
		must(d.t, <-served)
	}
	d.t.Cleanup(stop)
	return stop
}

func (d *daemon) listenTCP() net.Listener {
	d.t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(d.t, err)
	return l
}

// run starts the real binary.
func (d *daemon) run(flags ...string) *rig.Process {
	d.t.Helper()
	p, err := d.Serve(flags...)
	must(d.t, err)
	d.t.Cleanup(func() { p.Stop() })
	return p
}

func (d *daemon) edit(change func(*shadow.Draft) error) {
	d.t.Helper()
	must(d.t, shadow.Edit(d.t.Context(), d.File, change))
}

// put stores token with secret, or with a generated one if that is empty, and returns it.
func (d *daemon) put(token shadow.Token, secret string) string {
	d.t.Helper()
	if secret == "" {
		secret = string(shadow.GenerateToken())
	}
	var err error
	token.Current, err = shadow.NewCredential([]byte(secret), cheap)
	must(d.t, err)
	d.edit(func(draft *shadow.Draft) error {
		_, err := draft.Put(token)
		return err
	})
	return secret
}

func (d *daemon) create(id string, scopes ...string) string {
	d.t.Helper()
	return d.put(shadow.Token{ID: id, Scopes: scopes}, "")
}

func (d *daemon) cli(args ...string) string {
	d.t.Helper()
	out, err := d.Run("", args...)
	must(d.t, err)
	return out
}

func (d *daemon) dial() *rig.Conn {
	d.t.Helper()
	c, err := rig.Dial("unix", d.Socket)
	must(d.t, err)
	d.t.Cleanup(func() { c.Close() })
	return c
}

// want makes a request on a connection of its own and checks the status.
func (d *daemon) want(status int, request string) rig.Reply {
	d.t.Helper()
	c := d.dial()
	defer c.Close()
	return d.wantOn(c, status, request)
}

func (d *daemon) wantOn(c *rig.Conn, status int, request string) rig.Reply {
	d.t.Helper()
	reply, err := c.Ask(request)
	if err != nil {
		d.t.Fatalf("%.200q: %v", request, err)
	}
	if reply.Status != status {
		d.t.Errorf("%.200q: got %d %s, want %d", request, reply.Status, reply.Body, status)
	}
	return reply
}

// wantProblem checks that a request is rejected with an error that holds cause.
func (d *daemon) wantProblem(status int, cause, request string) {
	d.t.Helper()
	reply := d.want(status, request)
	var problem struct{ Error string }
	if json.Unmarshal([]byte(reply.Body), &problem) != nil || !strings.Contains(problem.Error, cause) {
		d.t.Errorf("%.200q: got %q, want an error with %q", request, reply.Body, cause)
	}
	if id := reply.Header.Get("X-Token-Id"); id != "" {
		d.t.Errorf("%.200q: a rejection names %q", request, id)
	}
}

func (d *daemon) wantClosed(c *rig.Conn) {
	d.t.Helper()
	if reply, err := c.Receive(); !errors.Is(err, io.EOF) {
		d.t.Errorf("got %v, %v, want the end of the connection", reply, err)
	}
}

func (d *daemon) status() (status client.Status) {
	d.t.Helper()
	must(d.t, json.Unmarshal([]byte(d.want(200, request("GET /v1/status")).Body), &status))
	return status
}

func (d *daemon) log() string {
	d.t.Helper()
	text, err := os.ReadFile(filepath.Join(d.Dir, "tokend.log"))
	must(d.t, err)
	return string(text)
}

// await polls for something that the daemon does in its own time.
func (d *daemon) await(what string, done func() bool) {
	d.t.Helper()
	for began := time.Now(); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Since(began) > 30*time.Second {
			d.t.Fatalf("gave up waiting for %s; the log:\n%s", what, d.log())
		}
	}
}

func (d *daemon) awaitLog(text string) {
	d.t.Helper()
	d.await(text, func() bool { return strings.Contains(d.log(), text) })
}

func bearer(secret string) string { return "Authorization: Bearer " + secret }

func auth(secret string) string { return request("GET /v1/auth", bearer(secret)) }
