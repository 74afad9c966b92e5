package client

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// These tests play a daemon that misbehaves. Those against the real one are in
// cmd/tokend/e2e/integration.

const accepted = `{"valid": true, "id": "ci", "scopes": ["deploy", "read"]}`

// clientOf returns a client of handler, and the count of its connections.
func clientOf(t *testing.T, handler http.HandlerFunc) (*Client, *atomic.Int32) {
	var connections atomic.Int32
	server := httptest.NewUnstartedServer(handler)
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	server.Start()
	t.Cleanup(server.Close)
	c := NewPlaintext(server.Listener.Addr().String())
	t.Cleanup(c.Close)
	return c, &connections
}

func answer(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		io.WriteString(w, body)
	}
}

// answerInHeaders replies as /v1/auth does, with the name, value pairs and no body.
func answerInHeaders(status int, pairs ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(pairs, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
	}
}

func TestStrangeReplyIsNoVerdict(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"empty 200":      answer(200, ""),
		"web page":       answer(200, "<html>hunter2</html>"),
		"no id":          answer(200, `{"valid": true}`),
		"200 not valid":  answer(200, `{"valid": false, "id": "ci", "reason": "invalid"}`),
		"cut short":      answer(200, accepted[:30]),
		"wrong type":     answer(200, `{"valid": true, "id": "ci", "scopes": 1}`),
		"endless":        answer(200, accepted+strings.Repeat(" ", maxReply)),
		"valid with 500": answer(500, accepted),
		"valid with 401": answer(401, accepted),
		"gateway's 401":  answer(401, "who is hunter2?"),
		"gateway's 403":  answer(403, `{"error": "forbidden\u001b[2J"}`),
		"empty 401":      answer(401, ""),
		"empty 403":      answer(403, ""),
		"id alone":       answerInHeaders(200, "X-Token-Id", "ci"),
		"scopes alone":   answerInHeaders(200, "X-Token-Scopes", "-"),
		"bad expiry":     answerInHeaders(200, "X-Token-Id", "ci", "X-Token-Scopes", "-", "X-Token-Expires", "soon"),
		"id with 401":    answerInHeaders(401, "X-Token-Id", "ci", "X-Token-Scopes", "-"),
		"redirect": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/elsewhere" {
				t.Error("a redirect was followed")
			}
			http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
		},
	} {
		c, _ := clientOf(t, handler)
		for _, secret := range []string{"hunter2", "hunter2\xff"} {
			identity, err := c.Verify(t.Context(), "ci", secret)
			if err == nil || errors.As(err, new(*RefusedError)) || identity.ID != "" {
				t.Errorf("%s: got %v, %v", name, identity, err)
			} else if text := err.Error(); strings.Contains(text, "hunter2") || strings.Contains(text, "\x1b") {
				t.Errorf("%s: the error is %q", name, text)
			}
		}
		if _, err := c.Status(t.Context()); err == nil {
			t.Errorf("%s: taken for a status", name)
		}
	}
}

func TestConnectionIsReused(t *testing.T) {
	c, connections := clientOf(t, answer(401, `{"valid": false, "reason": "invalid"}`))
	for range 5 {
		if _, err := c.Verify(t.Context(), "ci", "secret"); !errors.As(err, new(*RefusedError)) {
			t.Fatal(err)
		}
	}
	if n := connections.Load(); n != 1 {
		t.Errorf("%d connections", n)
	}
}

// The second request finds its kept connection dead only after it is written.
func TestDeadConnectionIsRetried(t *testing.T) {
	var requests atomic.Int32
	c, connections := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); string(body) != `{"secret":"secret"}` {
			t.Errorf("the body is %s", body)
		}
		if requests.Add(1) == 2 {
			panic(http.ErrAbortHandler)
		}
		io.WriteString(w, accepted)
	})
	for range 2 {
		if _, err := c.Verify(t.Context(), "", "secret"); err != nil {
			t.Fatal(err)
		}
	}
	if n := connections.Load(); n != 2 {
		t.Errorf("%d connections", n)
	}
}

func TestSilentDaemonTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New("unused")
		c.transport.DialContext = func(context.Context, string, string) (net.Conn, error) {
			near, far := net.Pipe()
			go io.Copy(io.Discard, far)
			return near, nil
		}
		takes := func(ctx context.Context, want time.Duration) {
			start := time.Now()
			_, err := c.Verify(ctx, "", "secret")
			if took := time.Since(start); !errors.Is(err, context.DeadlineExceeded) || took != want {
				t.Errorf("got %v after %v, want a timeout after %v", err, took, want)
			}
		}
		takes(t.Context(), defaultTimeout)
		for _, limit := range []time.Duration{time.Second, time.Hour} {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			takes(ctx, limit)
			cancel()
		}
	})
}

// In Basic, the id "a:b" with the secret "c" is the id "a" with the secret "b:c".
func TestColonInIDIsNeverSent(t *testing.T) {
	c, connections := clientOf(t, answer(200, accepted))
	if _, err := c.Verify(t.Context(), "a:b", "c\xff"); !errors.As(err, new(*RefusedError)) || connections.Load() != 0 {
		t.Errorf("got %v after %d connections", err, connections.Load())
	}
}

func TestAcceptanceOfAnotherIDIsARefusal(t *testing.T) {
	for secret, daemon := range map[string]http.HandlerFunc{"text": answer(200, accepted), "bytes\xff": accept} {
		c, _ := clientOf(t, daemon)
		if identity, err := c.Verify(t.Context(), "oauth2", secret); !errors.As(err, new(*RefusedError)) || identity.ID != "" {
			t.Errorf("%q: got %v, %v", secret, identity, err)
		}
	}
}
