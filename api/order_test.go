package api

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/shadow"
)

// A pausingHandler is the daemon's handler, with a hook right after a batch's look at the store.
type pausingHandler struct {
	handler
	afterStat atomic.Pointer[func()] // runs once
	offLoop   atomic.Bool            // every batch must wait for the store
}

type pausingBatch struct {
	transport.Batch
	handler *pausingHandler
}

func (h *pausingHandler) NewBatch() transport.Batch { return &pausingBatch{h.handler.NewBatch(), h} }

func (b *pausingBatch) TryBegin() bool {
	if b.handler.offLoop.Load() {
		b.Batch = b.handler.handler.NewBatch()
		return false
	}
	defer b.pause()
	return b.Batch.TryBegin()
}

func (b *pausingBatch) Begin(ctx context.Context) {
	b.Batch.Begin(ctx)
	b.pause()
}

func (b *pausingBatch) pause() {
	if hook := b.handler.afterStat.Swap(nil); hook != nil {
		(*hook)()
	}
}

// TestRequestAfterItsBatchsStat forces the one order in which sharing a stat could
// admit a revoked token: the stat, then the revocation, then a request's last byte.
func TestRequestAfterItsBatchsStat(t *testing.T) {
	for _, where := range []string{"on the loop", "off the loop"} {
		for _, shape := range []string{"pipelined", "split"} {
			t.Run(shape+" "+where, func(t *testing.T) {
				h, c, request := serveOneToken(t)
				replies := bufio.NewReader(c)
				send := func(text string) {
					if _, err := io.WriteString(c, text); err != nil {
						t.Error(err)
					}
				}
				want := func(status int) {
					t.Helper()
					if reply, err := http.ReadResponse(replies, nil); err != nil || reply.StatusCode != status {
						t.Fatalf("got %v, %v; want %d", reply, err, status)
					}
				}
				for settled := false; !settled; {
					_, settled = h.store.TrySnapshot()
					send(request)
					want(200)
				}

				before, after := request, request
				if shape == "split" {
					before, after = request[:len(request)-1], request[len(request)-1:]
				}
				h.offLoop.Store(where == "off the loop")
				revoke := func() {
					path := h.store.Status().Path
					if err := shadow.Edit(t.Context(), path, func(d *shadow.Draft) error { return d.Delete("ci") }); err != nil {
						t.Error(err)
					}
					send(after)
				}
				h.afterStat.Store(&revoke)
				if shape == "split" && where == "off the loop" {
					before = request + before // only a whole request makes a batch wait
				}
				send(before)
				if len(before) >= len(request) {
					want(200) // it was sent before the revocation, and its batch had begun
				}
				want(401)
			})
		}
	}
}

// serveOneToken returns a connection, and a request that the token "ci" makes good.
// The token is stored with SHA-256, so that every verdict on it is a batch's.
func serveOneToken(t *testing.T) (h *pausingHandler, c net.Conn, request string) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "tokend") // t.TempDir can be too long for a socket
	check(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	token := shadow.GenerateToken()
	credential, err := shadow.NewSHA256Credential(token)
	check(err)
	check(shadow.NewEditor(dir+"/token.shadow").EditOrCreate(t.Context(), func(d *shadow.Draft) error {
		_, err := d.Put(shadow.Token{ID: "ci", Current: credential})
		return err
	}))
	store, err := shadow.Open(dir+"/token.shadow", shadow.Options{})
	check(err)
	s, err := Listen(store, Config{Socket: dir + "/tokend.sock"})
	check(err)

	h = &pausingHandler{handler: handler{s}}
	served := make(chan error)
	go func() {
		served <- (&transport.Server{Handler: h, Listeners: s.listeners, ReadsBody: readsBody}).Serve(t.Context())
	}()
	t.Cleanup(func() {
		check(<-served)
		store.Close()
	})
	c, err = net.Dial("unix", dir+"/tokend.sock")
	check(err)
	t.Cleanup(func() { c.Close() })
	check(c.SetDeadline(time.Now().Add(time.Minute)))
	return h, c, "GET /v1/auth HTTP/1.1\r\nHost: tokend\r\nAuthorization: Bearer " + string(token) + "\r\n\r\n"
}
