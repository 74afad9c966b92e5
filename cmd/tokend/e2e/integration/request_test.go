package integration

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"
)

// An endpoint takes HTTP requests byte for byte as a test writes them, which
// net/http would tidy.
type endpoint struct{ network, address string }

type response struct {
	status int
	header http.Header
	body   string
}

func (e endpoint) dial(t *testing.T) net.Conn {
	t.Helper()
	conn, err := net.Dial(e.network, e.address)
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(timeout)))
	return conn
}

func (e endpoint) get(t *testing.T, target string, headers ...string) response {
	t.Helper()
	return e.send(t, http.MethodGet, target, "", headers...)
}

// send adds only a Host header. Each of headers is a whole line.
func (e endpoint) send(t *testing.T, method, target, body string, headers ...string) response {
	t.Helper()
	conn := e.dial(t)
	defer conn.Close()
	return roundTrip(t, conn, method, target, body, headers...)
}

func roundTrip(t *testing.T, conn net.Conn, method, target, body string, headers ...string) response {
	t.Helper()
	head := append([]string{method + " " + target + " HTTP/1.1", "Host: service.example"}, headers...)
	// A refusal can come before the body is written, so only the reply counts.
	go io.WriteString(conn, strings.Join(head, "\r\n")+"\r\n\r\n"+body)
	resp, err := http.ReadResponse(bufio.NewReader(conn), &http.Request{Method: method})
	must(t, err)
	text, err := io.ReadAll(resp.Body)
	must(t, err)
	return response{resp.StatusCode, resp.Header, string(text)}
}

func (r response) want(t *testing.T, status int) response {
	t.Helper()
	if r.status != status {
		t.Fatalf("got %d, want %d: %.200s", r.status, status, r.body)
	}
	return r
}

func bearer(token string) string { return "Authorization: Bearer " + token }

func contentLength(body string) string { return fmt.Sprint("Content-Length: ", len(body)) }
