package api_test

import (
	"context"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/daemonrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

var (
	must                        = rig.Must
	request                     = rig.Request
	auth, bearer, basic         = daemonrig.Auth, daemonrig.Bearer, daemonrig.Basic
	forge, counted, exchangeAll = daemonrig.Forge, daemonrig.Counted, daemonrig.ExchangeAll
)

// A daemon is a server in the test's own process, where the race detector sees it.
type daemon struct {
	*daemonrig.Daemon
	server *api.Server
}

func newDaemon(t *testing.T) *daemon {
	dir, err := os.MkdirTemp("", "tokend") // t.TempDir can be too long for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return &daemon{Daemon: daemonrig.New(&rig.Host{Sandbox: rig.NewSandbox("", dir), T: t})}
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

func (d *daemon) client() *client.Client {
	c := client.New(d.Socket)
	d.T.Cleanup(c.Close)
	return c
}
