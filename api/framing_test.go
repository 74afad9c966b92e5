package api_test

import (
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

func TestAnnouncedBodyIsNeitherAwaitedNorRead(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	d.serve(api.Config{})
	smuggled := request("POST /v1/cache/disable")

	for _, target := range []string{"POST /v1/auth", "GET /v1/auth?challenge=basic", "PUT /v1/envoy/-/upload", "GET /healthz"} {
		for _, announcement := range []string{
			fmt.Sprint("Content-Length: ", len(smuggled)), "content-length: 9999999999", "Content-Length: 9\r\nExpect: 100-continue",
			"Transfer-Encoding: chunked", "transfer-encoding:identity", "Content-Length: 0\r\nTransfer-Encoding: chunked",
			"Content-Length: 9\r\nConnection: keep-alive",
		} {
			// The last is more than the socket holds, so it is still being sent when the reply is.
			for _, body := range []string{"", smuggled, strings.Repeat(smuggled, 10_000)} {
				c := d.Dial(d.Socket)
				if reply := d.ExpectOn(c, 200, request(target, bearer(token), announcement)+body); !reply.Close {
					t.Errorf("%s with %q: the connection stays open", target, announcement)
				}
				d.ExpectClosed(c)
				c.Close()
			}
		}
	}
	c := d.Dial(d.Socket)
	d.ExpectOn(c, 400, request("POST /v1/verify", "Transfer-Encoding: identity")+smuggled)
	d.ExpectClosed(c)
	if !d.Status().Cache.Enabled {
		t.Error("a body was read as a request")
	}
}

func TestConnectionsAreKeptAlive(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	d.serve(api.Config{})
	body := `{"secret": "` + token + `"}`
	chunked := request("POST /v1/verify", "Transfer-Encoding: chunked") + fmt.Sprintf("1\r\n{\r\n%x\r\n%s\r\n0\r\n\r\n", len(body)-1, body[1:])

	c := d.Dial(d.Socket)
	d.ExpectOn(c, 200, request("POST /v1/auth", bearer(token), "Content-Length: 0"))
	d.ExpectOn(c, 200, "GET /v1/auth HTTP/1.0\r\nConnection: keep-alive\r\n"+bearer(token)+"\r\n\r\n")
	d.ExpectOn(c, 200, chunked)
	d.ExpectOn(c, 100, request("POST /v1/verify", fmt.Sprint("Content-Length: ", len(body)), "Expect: 100-continue"))
	d.ExpectOn(c, 200, body)
	d.ExpectOn(c, 404, request("GET /"))

	// Together they have far more lines than one request may.
	const pairs = 1000
	go c.Send(strings.Repeat(auth(token)+auth("wrong"), pairs))
	for i := range 2 * pairs {
		if reply, err := c.Receive(); err != nil || reply.Status != []int{200, 401}[i%2] {
			t.Fatalf("pipelined reply %d: %v, %v", i, reply, err)
		}
	}
}

func TestMalformedRequests(t *testing.T) {
	d := newDaemon(t)
	credential := bearer(d.Create("ci"))
	d.serve(api.Config{})

	for _, text := range []string{
		"hello\r\n\r\n", request("GET /v1/auth", credential, " folded"), request("GET /v1/auth?a b", credential),
		request("GET /v1/auth", credential, "no colon"), request("GET /v1/auth", credential, "Content-Length : 5"),
		request("GET /v1/auth", credential, "Content-Length: -1"), request("GET /v1/auth", credential, "Content-Length: 0", "Content-Length: 5"),
		request("POST /v1/verify", "Transfer-Encoding: gzip"), request("GET /v1/auth", credential+"\x00"),
		request("GET /v1/auth", "A: b\n"+credential), request("GET /v1/auth", "A: b\r"+credential),
		request("POST /v1/verify", "Transfer-Encoding: chunked", "Content-Length: 5") + "0\r\n\r\n",
		request("POST /v1/verify", "Transfer-Encoding: chunked") + "zz\r\n",
	} {
		c := d.Dial(d.Socket)
		d.ExpectOn(c, 400, text+request("GET /healthz"))
		d.ExpectClosed(c)
		c.Close()
	}
}

func TestHeaderLines(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	d.serve(api.Config{})

	filler := slices.Repeat([]string{"X: " + strings.Repeat(":", 50)}, 1024-2)
	d.Expect(200, request("GET /v1/auth", append(filler, bearer(token))...))
	d.Expect(200, rig.Post("/v1/verify", strings.Repeat("\n", 60_000)+`{"secret": "`+token+`"}`))
	lines := strings.Repeat("a:\r\n", 4000)
	d.ExpectProblem(431, "1,024 header lines", "GET /v1/auth HTTP/1.1\r\n"+lines)
	d.ExpectProblem(431, "1,024 header lines", request("POST /v1/verify", "Transfer-Encoding: chunked")+"0\r\n"+lines)
}

func TestOneConnectionHoldsLittleMemory(t *testing.T) {
	d := newDaemon(t)
	d.serve(api.Config{})
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	c, before := d.Dial(d.Socket), heap()
	for line := range 400 { // 24 MB, were each line's buffer kept
		d.ExpectOn(c, 200, request("GET /healthz", strings.Repeat("a:\r\n", line)+"Long: "+strings.Repeat("x", 60_000)))
	}
	if held := heap() - before; held > 2<<20 {
		t.Errorf("the connection holds %d bytes", held)
	}
}

func TestAbsoluteFormIsServed(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci", "read")
	d.serve(api.Config{})
	for target, status := range map[string]int{
		"http://tokend/v1/auth": 200, "https://tokend:9470/v1/auth?scope=read": 200, "http://tokend/v1/auth?scope=admin": 403,
		"http://tokend/v1/envoy/admin/../read/": 403, "http://tokend/x/../v1/auth": 404, "http://tokend?/v1/auth": 404,
	} {
		d.Expect(status, request("GET "+target, bearer(token)))
	}
	d.Expect(200, rig.Post("http://tokend/v1/verify", `{"secret": "`+token+`"}`))
}

func TestTLSHelloGetsA400AndNoTimeout(t *testing.T) {
	d := newDaemon(t)
	d.serve(api.Config{})
	d.ExpectProblem(400, "well-formed", "\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03")
}

// A proxy passes these on from its client, and would turn a 400 into a 500.
func TestHeadersThatAreNotReadStopNoVerdict(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci")
	d.serve(api.Config{})
	for _, headers := range []string{
		"", "Host:\r\n", "Host: a%\r\n", "Host: a@b\r\nHost: c\r\n", "Host: a\r\nTrailer: Content-Length\r\n",
		"Host: a\r\nX-Note: \x01\x1b\x7f\xff\r\n", "Host: a\r\nContent-Type: a/b\r\nContent-Type: c/d\r\n", "Host: a\r\nX(y): z\r\n",
	} {
		c, head := d.Dial(d.Socket), "GET /v1/auth HTTP/1.1\r\n"+headers
		d.ExpectOn(c, 200, head+bearer(token)+"\r\n\r\n")
		d.ExpectOn(c, 401, head+bearer(token+"\x01")+"\r\n\r\n")
	}
}

func TestStatusesOfAConnection(t *testing.T) {
	d := newDaemon(t)
	d.Put(shadow.Token{ID: "ci", Scopes: []string{"read"}}, "hello")
	d.serve(api.Config{})
	const credential, body = "Authorization: Bearer ci:hello", `{"id": "ci", "secret": "hello"}`
	chunked := request("POST /v1/verify", "Transfer-Encoding: chunked", "Trailer: Sum") +
		fmt.Sprintf("1;x=y\r\n{\r\n%x\r\n%s\r\n0\r\nSum: 1\r\n\r\n", len(body)-1, body[1:])
	statusLine := regexp.MustCompile(`(?m)^HTTP/1\.1 (\d{3}) `)

	// Each is followed by a request that gets 404 if the connection is still open.
	for _, c := range []struct{ input, want string }{
		{request("GET /v1/auth?scope=read", credential), "200 404"},
		{request("HEAD /v1/auth?scope=admin&challenge=basic", credential), "403 404"},
		{request("PUT /v1/envoy/read/../x?y", "x-api-key:ci:hello", "Content-Length: 0"), "200 404"},
		{"\r\nGET /v1/auth HTTP/1.0\r\nConnection: keep-alive\r\n" + credential + "\r\n\r\n", "200 404"},
		{"GET //h/healthz HTTP/1.0\r\n\r\n", "404"},
		{rig.Post("/v1/verify", body), "200 404"},
		{rig.Post("/v1/verify", body, "Expect: 100-continue") + "\r\n", "100 200 404"},
		{chunked, "200 404"},
		{rig.Post("/v1/verify", body, "Transfer-Encoding: identity"), "400"},
		{rig.Post("/v1/auth", "body", credential, "Expect: 100-continue"), "200"},
		{request("POST /v1/verify", "Content-Length: 65537", "Expect: 100-continue"), "413"},
		{request("POST /v1/verify", "Content-Length: 999"), "400"},
		{request("GET /readyz", "Connection: close"), "200"},
		{request("GET /v1/status", "Expect: 100-continue"), "200 404"},
		{request("POST /v1/verify", "Transfer-Encoding: chunked", "Expect: 100-continue") + "1\r\n{\r\n", "100 400"},
		{request("OPTIONS *"), "404 404"},
		{request("CONNECT host:1"), "404 404"},
		{request("GET ftp://user@host/healthz"), "404 404"},
		{request("GET http://host/healthz"), "200 404"},
		{request("GET /v1/auth", "Authorization: Bearer", " ci:hello"), "400"},
		{"GET /healthz HTTP/1.1\nHost: [::1]:80\n\r\n\r\n", "400"},
		{"\x16\x03\x01\x02\x00\x01", "400"},
	} {
		var got []string
		for _, match := range statusLine.FindAllStringSubmatch(exchangeAll(t, d.Socket, c.input+request("GET /next")), -1) {
			got = append(got, match[1])
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%q: got %v, want %s", c.input, got, c.want)
		}
	}
}
