package admin_test

import (
	"context"
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/verifycache"
)

// A fleet may wait out a lease, which is longer than the limits on a client.
func TestAReplyOutlastsTheTimeouts(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.backend.hook(func(ctx context.Context, edit func() error) error {
		time.Sleep(transport.IOTimeout + time.Second)
		return edit()
	})
	f.wantVerdict(verifycache.Accepted, f.want(201, "POST /v1/tokens", "{}").field("token"))
}

func TestShutdownHandsOverATokenThatWaitsForAFleet(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	stored := make(chan struct{})
	f.backend.hook(func(ctx context.Context, edit func() error) error {
		if err := edit(); err != nil {
			return err
		}
		close(stored)
		<-ctx.Done()
		return &manage.UnconfirmedError{Hosts: []string{"web-2"}}
	})
	conn := f.send(request(f.token, "POST /v1/tokens", ""))
	await(t, stored)
	must(t, f.stop())
	r := f.receive(conn)
	if r.status != 202 {
		t.Errorf("got %d %s, want 202", r.status, r.body)
	}
	f.wantVerdict(verifycache.Accepted, r.field("token"))
}

// Such a client, like socat, looks to net/http as if it had hung up.
func TestAClientThatClosesItsSendingSideIsServed(t *testing.T) {
	f := newFixture(t)
	f.backend.hook(func(_ context.Context, edit func() error) error {
		time.Sleep(100 * time.Millisecond) // for the server to notice
		return edit()
	})
	for _, c := range []struct {
		line, body string
		status     int
	}{{"POST /v1/tokens", `{"id": "cust-1"}`, 201}, {"DELETE /v1/tokens/cust-1", "", 204}} {
		conn := f.send(request(f.token, c.line, c.body))
		must(t, conn.(*net.UnixConn).CloseWrite())
		if r := f.receive(conn); r.status != c.status {
			t.Errorf("%s: got %d %s", c.line, r.status, r.body)
		}
	}
}

func TestABlockedLogDelaysOnlyTheRepliesToEdits(t *testing.T) {
	unread, blocked := io.Pipe()
	f := newFixture(t, func(c *admin.Config) { c.Logger = slog.New(slog.NewTextHandler(blocked, nil)) })
	secret := f.add(shadow.Token{ID: "cust-1"})
	deleted := make(chan struct{})
	f.backend.hook(func(_ context.Context, edit func() error) error {
		defer close(deleted)
		return edit()
	})
	conn := f.send(request(f.token, "DELETE /v1/tokens/cust-1", ""))
	await(t, deleted)
	f.wantVerdict(verifycache.Invalid, secret)
	f.want(404, "GET /v1/tokens/cust-1", "")

	must(t, conn.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
	if n, _ := conn.Read(make([]byte, 1)); n > 0 {
		t.Fatal("the reply came before its line was logged")
	}
	must(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		_, _ = io.Copy(f.log, unread)
	}()
	r := f.receive(conn)
	must(t, f.stop())
	blocked.Close()
	await(t, copied)
	if lines := f.log.lines("msg=edit"); r.status != 204 || len(lines) != 1 || !strings.Contains(lines[0], "verb=delete") {
		t.Errorf("got %d, and the log has %q", r.status, lines)
	}
}
