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

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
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
	*rig.Host
	server *api.Server // nil for the real binary
}

func newDaemon(t *testing.T) *daemon {
	d := &daemon{Host: rig.NewHost(t)}
	_, err := shadow.Init(t.Context(), d.File)
	must(t, err)
	return d
}

// listen opens the sockets in this process.
func (d *daemon) listen(config api.Config) (*api.Server, error) {
	log, err := os.OpenFile(filepath.Join(d.Dir, "tokend.log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	must(d.T, err)
	d.T.Cleanup(func() { log.Close() })
	config.Socket, config.Logger = d.Socket, slog.New(slog.NewTextHandler(log, nil))
	store, err := shadow.Open(d.File, shadow.Options{Logger: config.Logger})
	must(d.T, err)
	d.T.Cleanup(func() { store.Close() })
	return api.Listen(store, config)
}

// serve runs the server in this process until stop is called or the test ends.
func (d *daemon) serve(config api.Config) (stop func()) {
	d.T.Helper()
	server, err := d.listen(config)
	must(d.T, err)
	d.server = server
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(ctx)
		close(served)
	}()
	stop = func() {
		cancel()
		must(d.T, <-served)
	}
	d.T.Cleanup(stop)
	return stop
}

func (d *daemon) listenTCP() net.Listener {
	d.T.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(d.T, err)
	return l
}

func (d *daemon) edit(change func(*shadow.Draft) error) {
	d.T.Helper()
	must(d.T, shadow.Edit(d.T.Context(), d.File, change))
}

// put stores token with secret, or with a generated one if that is empty, and returns it.
func (d *daemon) put(token shadow.Token, secret string) string {
	d.T.Helper()
	if secret == "" {
		secret = string(shadow.GenerateToken())
	}
	var err error
	token.Current, err = shadow.NewCredential([]byte(secret), cheap)
	must(d.T, err)
	d.edit(func(draft *shadow.Draft) error {
		_, err := draft.Put(token)
		return err
	})
	return secret
}

func (d *daemon) create(id string, scopes ...string) string {
	d.T.Helper()
	return d.put(shadow.Token{ID: id, Scopes: scopes}, "")
}

// want makes a request on a connection of its own and checks the status.
func (d *daemon) want(status int, request string) rig.Reply {
	d.T.Helper()
	c := d.Dial(d.Socket)
	defer c.Close()
	return d.wantOn(c, status, request)
}

func (d *daemon) wantOn(c *rig.Conn, status int, request string) rig.Reply {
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

// wantProblem checks that a request is rejected with an error that holds cause.
func (d *daemon) wantProblem(status int, cause, request string) {
	d.T.Helper()
	reply := d.want(status, request)
	var problem struct{ Error string }
	if json.Unmarshal([]byte(reply.Body), &problem) != nil || !strings.Contains(problem.Error, cause) {
		d.T.Errorf("%.200q: got %q, want an error with %q", request, reply.Body, cause)
	}
	if id := reply.Header.Get("X-Token-Id"); id != "" {
		d.T.Errorf("%.200q: a rejection names %q", request, id)
	}
}

func (d *daemon) wantClosed(c *rig.Conn) {
	d.T.Helper()
	if reply, err := c.Receive(); !errors.Is(err, io.EOF) {
		d.T.Errorf("got %v, %v, want the end of the connection", reply, err)
	}
}

func (d *daemon) status() (status client.Status) {
	d.T.Helper()
	must(d.T, json.Unmarshal([]byte(d.want(200, request("GET /v1/status")).Body), &status))
	return status
}

func (d *daemon) log() string {
	d.T.Helper()
	text, err := os.ReadFile(filepath.Join(d.Dir, "tokend.log"))
	must(d.T, err)
	return string(text)
}

func (d *daemon) awaitLog(text string) {
	d.T.Helper()
	rig.Eventually(d.T, text, func() bool { return strings.Contains(d.log(), text) })
}

func bearer(secret string) string { return "Authorization: Bearer " + secret }

func auth(secret string) string { return request("GET /v1/auth", bearer(secret)) }
