//go:build integration

package daemon

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// intendedChanges are what the release answers differently, on purpose, when the
// input matches. Later statuses of that connection are not compared.
var intendedChanges = []struct {
	released string
	input    *regexp.Regexp
}{
	{"404", regexp.MustCompile(`(?i)https?://`)},                                              // the absolute form is served
	{"404", regexp.MustCompile(`/v1/reload`)},                                                 // a new route
	{"400", regexp.MustCompile(`[?&](header|address|body)=|"address"`)},                       // new parameters
	{"401", regexp.MustCompile(`(?is)authorization:.*x-api-key:|x-api-key:.*authorization:`)}, // one credential in both
}

// FuzzAgainstTheRelease sends the same bytes, split at the same random points, to
// the event loop and to the released daemon, and wants the same statuses.
func FuzzAgainstTheRelease(f *testing.F) {
	const credential, body = "Authorization: Bearer ci:hello", `{"id": "ci", "secret": "hello"}`
	chunked := request("POST /v1/verify", "Transfer-Encoding: chunked", "Trailer: Sum") + fmt.Sprintf("1;x=y\r\n{\r\n%x\r\n%s\r\n0\r\nSum: 1\r\n\r\n", len(body)-1, body[1:])
	seeds := []string{
		request("GET /v1/auth?scope=read", credential), request("HEAD /v1/auth?scope=admin&challenge=basic", credential),
		request("PUT /v1/envoy/read/../x?y", "x-api-key:ci:hello", "Content-Length: 0"), request("GET /v1/auth", "Authorization: Bearer", " ci:hello"),
		"\r\nGET /v1/auth HTTP/1.0\r\nConnection: keep-alive\r\n" + credential + "\r\n\r\n", "GET //h/healthz HTTP/1.0\r\n\r\n",
		rig.Post("/v1/verify", body), rig.Post("/v1/verify", body, "Expect: 100-continue") + "\r\n", chunked,
		rig.Post("/v1/verify", body, "Transfer-Encoding: identity"), rig.Post("/v1/auth", "body", credential, "Expect: 100-continue"),
		request("POST /v1/verify", "Content-Length: 65537"), request("GET /readyz", "Connection: close"), request("GET /v1/status", "Expect: 100-continue"),
		request("POST /v1/verify", "Transfer-Encoding: chunked", "Expect: 100-continue") + "1\r\n{\r\n", request("OPTIONS *"), request("CONNECT host:1"), request("GET ftp://user@host/healthz"), request("GET http://host/healthz"),
		"GET /healthz HTTP/1.1\nHost: [::1]:80\n\r\n\r\n", "\x16\x03\x01\x02\x00\x01",
	}
	for i, seed := range seeds {
		f.Add(seed+seeds[(i+1)%len(seeds)]+seeds[0], uint64(i))
		for n := 1; n < len(seed); n += 3 {
			f.Add(seed[:n], uint64(n))
		}
	}
	// Mutation seldom combines framing headers, so some seeds do.
	r := rand.New(rand.NewPCG(1, 0))
	pick := func(from ...string) string { return from[r.IntN(len(from))] }
	for i := range 500 {
		input := pick("GET", "POST", "POST", "HEAD") + pick(" /v1/verify", " /v1/verify", " /v1/auth", " /x") + pick(" HTTP/1.1", " HTTP/1.1", " HTTP/1.0") + "\r\nHost: h\r\n"
		for range r.IntN(4) {
			input += pick(credential, fmt.Sprint("Content-Length: ", len(body)), "Content-Length: 0", "Content-Length: 70000", "Transfer-Encoding: chunked",
				"transfer-encoding: identity", "Expect: 100-continue", "Connection: close", "Connection: keep-alive", "Trailer: Sum", " folded") + pick("\r\n", "\r\n", "\n")
		}
		_, chunks, _ := strings.Cut(chunked, "\r\n\r\n")
		f.Add(input+"\r\n"+pick("", body, chunks, "0\r\n\r\n", "0\r\n")+pick("", seeds[0]), uint64(i))
	}
	loop, release := serveBoth(f)

	f.Fuzz(func(t *testing.T, input string, split uint64) {
		if strings.Count(input, "\n") > 1024 {
			t.Skip("the release enforces the limit on lines only roughly")
		}
		got, want := statuses(t, loop, input, split), statuses(t, release, input, split)
		for i := range want {
			if i < len(got) && got[i] == want[i] {
				continue
			}
			for _, change := range intendedChanges {
				if want[i] == change.released && change.input.MatchString(input) {
					return
				}
			}
			break
		}
		if !slices.Equal(got, want) {
			t.Errorf("%q: got %v, and from the release %v", input, got, want)
		}
	})
}

// serveBoth runs today's daemon in this process, where the fuzzer sees its coverage.
func serveBoth(f *testing.F) (loop, release string) {
	dir, err := os.MkdirTemp("", "tokend")
	must(f, err)
	f.Cleanup(func() { os.RemoveAll(dir) })
	binary, err := rig.BuildRelease(dir)
	must(f, err)
	old := rig.NewSandbox(binary, dir)
	must(f, old.Write(`{"version": 1, "tokens": {"ci": {"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00=", "scopes": ["read"]}}}`))
	p, err := old.Serve("--guess-rate", "0")
	must(f, err)
	f.Cleanup(func() { p.Stop() })

	store, err := shadow.Open(old.File, shadow.Options{})
	must(f, err)
	server, err := api.Listen(store, api.Config{Socket: dir + "/loop.sock", Verifier: verifycache.Options{GuessRate: -1}})
	must(f, err)
	ctx, served := f.Context(), make(chan error)
	go func() { served <- server.Serve(ctx) }()
	f.Cleanup(func() {
		must(f, <-served)
		store.Close()
	})
	return dir + "/loop.sock", old.Socket
}

var statusLine = regexp.MustCompile(`(?m)^HTTP/1\.1 (\d{3}) `)

// statuses sends input in up to four pieces, half-closes, and lists the replies.
func statuses(t *testing.T, socket, input string, split uint64) (list []string) {
	c, err := rig.Dial("unix", socket)
	must(t, err)
	defer c.Close()
	go func() { // errors mean that the daemon has had enough
		r := rand.New(rand.NewPCG(split, 0))
		for range r.IntN(4) {
			n := r.IntN(len(input) + 1)
			_ = c.Send(input[:n])
			input = input[n:]
			time.Sleep(100 * time.Microsecond)
		}
		_ = c.Send(input)
		_ = c.Conn.(*net.UnixConn).CloseWrite()
	}()
	must(t, c.SetReadDeadline(time.Now().Add(time.Minute)))
	replies, err := io.ReadAll(c) // a reset after the replies loses nothing
	if os.IsTimeout(err) {
		t.Fatalf("%s hangs after %q", socket, replies)
	}
	for _, match := range statusLine.FindAllSubmatch(replies, -1) {
		list = append(list, string(match[1]))
	}
	return list
}
