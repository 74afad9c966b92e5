//go:build integration

package integration

import (
	"bufio"
	"crypto/sha1"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"
)

// open sends a GET and returns once the reply's headers have arrived.
func (s *stack) open(target string, headers ...string) (*http.Response, *bufio.ReadWriter) {
	s.T.Helper()
	conn := s.proxy.dial(s.T)
	_, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: service.example\r\n%s\r\n\r\n",
		target, strings.Join(headers, "\r\n"))
	must(s.T, err)
	stream := bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn))
	resp, err := http.ReadResponse(stream.Reader, nil)
	must(s.T, err)
	return resp, stream
}

// The service sends each event only after the client has the one before, so a
// proxy that holds events back never finishes.
func TestEventsArriveAsTheyAreSent(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		events := []string{"data: one\n\n", "data: two\n\n", "data: three\n\n"}
		for _, header := range []http.Header{
			{"Content-Type": {"text/event-stream"}},
			{"Content-Type": {"application/x-ndjson"}},
			// Not in chunks: the reply ends when the connection does.
			{"Content-Type": {"text/event-stream"}, "Transfer-Encoding": {"identity"}},
		} {
			received := make(chan struct{}, len(events))
			s.setService(func(w http.ResponseWriter, r *http.Request) {
				maps.Copy(w.Header(), header)
				for _, event := range events {
					fmt.Fprint(w, event)
					w.(http.Flusher).Flush()
					select {
					case <-received:
					case <-r.Context().Done():
						return
					}
				}
			})
			resp, _ := s.open("/", bearer(s.plain), "Accept-Encoding: gzip")
			for _, event := range events {
				got := make([]byte, len(event))
				if _, err := io.ReadFull(resp.Body, got); err != nil || string(got) != event {
					t.Fatalf("%v: got %q, %v; want %q", header, got, err, event)
				}
				received <- struct{}{}
			}
		}
	})
}

// Go's HTTP/1 server closes a request's body when the reply starts. If a proxy
// written in Go has not yet read to the end of that body, it cuts the reply off.
// The Caddy examples avoid this race; Traefik has no setting that does.
func TestStreamThatAnswersAPostIsWhole(t *testing.T) {
	through(t, only(allConfigs, nginxAndCaddy...), func(t *testing.T, s *stack) {
		s.setService(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body) // the client checks it
			fmt.Fprint(w, "you said ")
			w.(http.Flusher).Flush()
			time.Sleep(time.Millisecond) // widens the race
			w.Write(body)
		})
		const body = "{env.HOME}\x00\xff"
		for range 100 {
			got := s.proxy.send(t, "POST", "/", body, bearer(s.admin), contentLength(body)).body
			if got != "you said "+body {
				t.Fatalf("got %q", got)
			}
		}
	})
}

// HAProxy refuses a request for a WebSocket that lacks this header.
const webSocketKey = "Sec-WebSocket-Key: dG9rZW5kIHdlYnNvY2tldA=="

// serveWebSocket completes the handshake of RFC 6455, sends the bytes of greeting, and then echoes.
func serveWebSocket(t *testing.T, w http.ResponseWriter, r *http.Request, greeting string) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		t.Error(err)
		return
	}
	defer conn.Close()
	accept := sha1.Sum([]byte(r.Header.Get("Sec-WebSocket-Key") + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"))
	fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"+
		"Sec-WebSocket-Accept: %s\r\n\r\n%s", base64.StdEncoding.EncodeToString(accept[:]), greeting)
	_, _ = io.Copy(conn, buffered) // until the client hangs up
}

func TestWebSocketUpgrades(t *testing.T) {
	handshake := []string{"Connection: keep-alive, Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13",
		webSocketKey}
	through(t, allConfigs, func(t *testing.T, s *stack) {
		s.wantRefused(s.proxy.get(t, "/", handshake...), 401, "invalid")

		// The service greets the token's owner and then echoes. A proxy does not parse frames.
		s.setService(func(w http.ResponseWriter, r *http.Request) {
			if !r.ProtoAtLeast(1, 1) || r.Header.Get("Upgrade") != "websocket" ||
				!strings.EqualFold(r.Header.Get("Connection"), "upgrade") {
				http.Error(w, "not a handshake", http.StatusBadRequest)
				return
			}
			serveWebSocket(t, w, r, "hello "+r.Header.Get("X-Token-Id")+"\n")
		})
		resp, stream := s.open("/", append(handshake, bearer(s.plain))...)
		if resp.StatusCode != http.StatusSwitchingProtocols {
			t.Fatalf("the handshake got %s", resp.Status)
		}
		for _, want := range []string{"hello plain\n", "ping\n", "ping\n"} {
			if got, err := stream.ReadString('\n'); got != want {
				t.Fatalf("got %q, %v; want %q", got, err, want)
			}
			fmt.Fprintln(stream, "ping")
			must(t, stream.Flush())
		}
	})
}

// After an upgrade to h2c a client could send the service any request, with any identity.
func TestH2CUpgradeNeverReachesTheService(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		for _, upgrade := range [][]string{
			{"Upgrade: h2c"}, {"Upgrade: h2c, websocket"}, {"Upgrade: h2c", "Upgrade: websocket"},
		} {
			headers := append(upgrade, bearer(s.plain), webSocketKey, "Connection: Upgrade, HTTP2-Settings",
				"HTTP2-Settings: AAMAAABk")
			r := s.proxy.get(t, "/", headers...)
			if s.config.program == "traefik" {
				s.wantBlocked(r, 400, 404) // it cannot drop a header by its value
			} else if v := s.wantForwarded(r, "plain", "-"); v.header["Upgrade"] != nil {
				t.Errorf("%q reached the service as %v", upgrade, v.header)
			}
		}
	})
}

// Only nginx limits a reply's time by default. Shortening the
// example's hour shows that this is the limit which applies to the service.
func TestNginxTimeoutIsTheExamples(t *testing.T) {
	each(t, only(allConfigs, "nginx"), func(t *testing.T, c config) {
		s := newStack(t, c, "proxy_read_timeout 1h;", "proxy_read_timeout 100ms;")
		s.setService(func(_ http.ResponseWriter, r *http.Request) {
			select {
			case <-r.Context().Done():
			case <-time.After(timeout / 2): // before nginx's default would end it
			}
		})
		s.proxy.get(t, "/", bearer(s.plain)).want(t, 504)
	})
}

func TestReplyMayTakeTenMinutes(t *testing.T) {
	if os.Getenv("TOKEND_PROOF") != "long" {
		t.Skip("set TOKEND_PROOF=long, and give go test -timeout 20m")
	}
	const silence = 10*time.Minute + 5*time.Second
	replies := map[config]*bufio.Reader{}
	for _, c := range allConfigs {
		s := newStack(t, c)
		s.setService(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(silence)
			w.WriteHeader(http.StatusAccepted)
		})
		conn := s.proxy.dial(t)
		must(t, conn.SetDeadline(time.Now().Add(silence+5*timeout)))
		_, err := fmt.Fprintf(conn, "POST / HTTP/1.1\r\nHost: service.example\r\n%s\r\n%s\r\n\r\nx", bearer(s.plain),
			contentLength("x"))
		must(t, err)
		replies[c] = bufio.NewReader(conn)
	}
	for c, reply := range replies {
		if line, err := reply.ReadString('\n'); !strings.HasPrefix(line, "HTTP/1.1 202") {
			t.Errorf("%v: got %q, %v", c, line, err)
		}
	}
}
