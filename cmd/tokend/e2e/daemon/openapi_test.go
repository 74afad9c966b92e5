package daemon

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// TestOpenAPI provokes every response and header that openapi.yaml lists from a real daemon,
// and checks each against the document.
func TestOpenAPI(t *testing.T) {
	t.Parallel() // the 408 waits for the daemon's read timeout
	a := newAudit(t)
	dir, err := os.MkdirTemp("", "tokend")
	a.must(err)
	defer os.RemoveAll(dir)
	binary, err := rig.Build(dir)
	a.must(err)
	box := rig.NewSandbox(binary, dir)
	const hello = `"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00="` // of "hello"
	a.must(os.WriteFile(box.File, []byte(`{"version": 1, "tokens": {
		"ci": {`+hello+`, "scopes": ["deploy", "read"], "expires": "2099-01-01T00:00:00Z", "owner": "acme"},
		"acme": {"kind": "owner", "meta": {"plan": "pro"}},
		"bare": {`+hello+`},
		"once": {`+hello+`, "scopes": ["deploy"], "rate": "3/d"},
		"away": {`+hello+`, "cidrs": ["192.0.2.0/24"]},
		"late": {`+hello+`, "expires": "2001-01-01T00:00:00Z"},
		"off": {`+hello+`, "disabled": true}}}`), 0o600))
	listen, err := rig.FreePort()
	a.must(err)
	probes, err := rig.FreePort()
	a.must(err)
	daemon, err := box.Serve("--listen", listen, "--metrics-listen", probes, "--guess-rate", "1")
	a.must(err)
	defer daemon.Stop()
	a.must(errors.Join(daemon.WaitListening("tcp", listen), daemon.WaitListening("tcp", probes)))
	unix, tcp, metrics := a.at("unix", box.Socket), a.at("tcp", listen), a.at("tcp", probes)

	const envoy, cache, reload = "/v1/envoy/{scopes}/{path}", "/v1/cache/{action}", "/v1/reload"
	routes := map[string]func(id, secret, scope string) int{
		"/v1/auth": func(id, secret, scope string) int {
			return unix("/v1/auth", "GET /v1/auth?challenge=basic&body=json&meta=plan&paid=&scope="+scope, "X-Api-Key: "+id+":"+secret+"\r\n\r\n")
		},
		envoy: func(id, secret, scope string) int {
			return unix(envoy, "GET /v1/envoy/"+scope+";meta=plan/page", "X-Token-Body: json\r\nX-Api-Key: "+id+":"+secret+"\r\n\r\n")
		},
		"/v1/verify": func(id, secret, scope string) int {
			return unix("/v1/verify", "POST /v1/verify", withBody(fmt.Sprintf(`{"id": %q, "secret": %q, "scopes": [%q], "meta": ["plan"]}`, id, secret, scope)))
		},
	}
	for path, ask := range routes {
		a.want(200, ask("ci", "hello", "deploy"))
		a.want(400, ask("ci", "hello", "no!"))
		a.want(401, ask("ci", "wrong", "deploy"))
		a.want(401, ask("late", "hello", "deploy"))
		a.want(401, ask("off", "hello", "deploy"))
		a.want(403, ask("ci", "hello", "admin"))
		a.want(403, ask("away", "hello", "deploy"))
		a.want(200, ask("once", "hello", "deploy"))
		a.want(403, ask("once", "hello", "admin"))
		a.want(431, unix(path, "GET "+strings.NewReplacer("{", "", "}", "").Replace(path), "Cookie: "+strings.Repeat("c", 65<<10)+"\r\n\r\n"))
	}
	delete(a.unseen, envoy+" 200 X-Token-Paid") // it shares the responses of /v1/auth, but has no "paid"
	const review = "/v1/tokenreview/{scopes}"
	routes["/v1/introspect"] = func(id, secret, scope string) int {
		return unix("/v1/introspect", "POST /v1/introspect?scope="+scope, withBody("token="+id+":"+secret))
	}
	routes[review] = func(id, secret, scope string) int {
		const form = `{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": "%s:%s"}}`
		return unix(review, "POST /v1/tokenreview/"+scope, withBody(fmt.Sprintf(form, id, secret)))
	}
	for _, ask := range []func(id, secret, scope string) int{routes["/v1/introspect"], routes[review]} {
		a.want(200, ask("ci", "hello", "deploy"))
		a.want(200, ask("ci", "hello", "admin"))
		a.want(400, ask("ci", "hello", "no!"))
	}
	for _, ask := range routes {
		a.want(429, ask("once", "hello", "deploy"))
	}
	_, err = box.Run("", "disable", "once")
	a.must(err)
	for _, path := range []string{"/v1/auth", envoy, "/v1/verify"} {
		a.want(401, routes[path]("once", "hello", "deploy"))
	}
	a.want(200, unix("/v1/auth", "GET /v1/auth", "X-Api-Key: bare:hello\r\n\r\n"))
	a.want(200, unix("/v1/verify", "POST /v1/verify", withBody(`{"id": "bare", "secret": "hello"}`)))
	a.want(400, unix("/v1/verify", "POST /v1/verify", withBody(`{"secret": "hello", "scope": "deploy"}`)))
	a.want(400, unix("/v1/verify", "POST /v1/verify?scope=deploy", withBody(`{"id": "bare", "secret": "hello"}`)))
	a.want(404, metrics("/v1/verify", "POST /v1/verify", withBody(`{"secret": "hello"}`)))
	a.want(405, unix("/v1/verify", "GET /v1/verify", "\r\n"))
	a.want(408, unix("/v1/verify", "POST /v1/verify", "Content-Length: 20\r\n\r\n{"))
	a.want(413, unix("/v1/verify", "POST /v1/verify", withBody(strings.Repeat(" ", 65<<10))))

	for _, path := range []string{"/v1/status", "/metrics", "/healthz", "/readyz"} {
		a.want(200, unix(path, "GET "+path, "\r\n"))
	}
	a.want(404, tcp("/v1/status", "GET /v1/status", "\r\n"))
	a.want(404, tcp("/metrics", "GET /metrics", "\r\n"))
	for _, action := range []string{"flush", "disable", "enable"} {
		a.want(200, unix(cache, "POST /v1/cache/"+action, withBody("")))
	}
	a.want(404, tcp(cache, "POST /v1/cache/flush", withBody("")))
	a.want(405, unix(cache, "GET /v1/cache/flush", "\r\n"))
	a.want(204, unix(reload, "POST "+reload, withBody("")))
	a.want(404, tcp(reload, "POST "+reload, withBody("")))
	if os.Getuid() == 0 {
		a.must(errors.Join(os.Chmod(dir, 0o711), os.Chmod(box.Socket, 0o666)))
		a.want(403, a.exchange(a.dialAsNobody(box.Socket), cache, "POST /v1/cache/flush", withBody("")))
		a.want(403, a.exchange(a.dialAsNobody(box.Socket), reload, "POST "+reload, withBody("")))
	} else {
		delete(a.unseen, reload+" 403")
		t.Log("only root can call as another user, so the 403 of " + cache + " is not provoked")
		delete(a.unseen, cache+" 403")
	}

	for path, ask := range routes {
		for i := range 1000 { // spends the guess budget
			if ask("ci", fmt.Sprint(len(path), "guess", i), "deploy") == 429 {
				break
			}
		}
	}
	a.must(os.WriteFile(box.File, []byte("{"), 0o600))
	for _, ask := range routes {
		a.want(503, ask("ci", "hello", "deploy"))
	}
	a.want(500, unix(reload, "POST "+reload, withBody("")))
	a.want(503, unix("/readyz", "GET /readyz", "\r\n"))
	a.want(200, unix("/v1/status", "GET /v1/status", "\r\n"))

	for response := range a.unseen {
		t.Errorf("%s is documented but was not provoked", response)
	}
}

// withBody ends a request's headers.
func withBody(body string) string {
	return fmt.Sprintf("Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
}

// An audit checks replies against openapi.yaml, each of whose paths has one operation.
type audit struct {
	t      *testing.T
	routes map[string]*routers.Route
	unseen map[string]bool // by "PATH STATUS" and "PATH STATUS HEADER"
}

func newAudit(t *testing.T) *audit {
	a := &audit{t: t, routes: map[string]*routers.Route{}, unseen: map[string]bool{}}
	doc, err := openapi3.NewLoader().LoadFromFile("../../../../api/openapi.yaml")
	a.must(err)
	a.must(doc.Validate(t.Context()))
	// The document leaves room for later fields. Today's must all be in it.
	for _, schema := range doc.Components.Schemas {
		schema.Value.WithoutAdditionalProperties()
	}
	for path, item := range doc.Paths.Map() {
		for method, operation := range item.Operations() {
			a.routes[path] = &routers.Route{Spec: doc, Path: path, PathItem: item, Method: method, Operation: operation}
			for status, response := range operation.Responses.Map() {
				a.unseen[path+" "+status] = true
				for name := range response.Value.Headers {
					a.unseen[path+" "+status+" "+http.CanonicalHeaderKey(name)] = true
				}
			}
		}
	}
	return a
}

// at returns exchange, for a new connection to address each time.
func (a *audit) at(network, address string) func(path, line, rest string) int {
	return func(path, line, rest string) int {
		a.t.Helper()
		conn, err := net.Dial(network, address)
		a.must(err)
		return a.exchange(conn, path, line, rest)
	}
}

// exchange sends a method and target, then rest from the headers on. It checks the
// reply against what the document says of path, and returns its status.
func (a *audit) exchange(conn net.Conn, path, line, rest string) int {
	a.t.Helper()
	defer conn.Close()
	a.must(conn.SetDeadline(time.Now().Add(time.Minute)))
	go io.WriteString(conn, line+" HTTP/1.1\r\nHost: tokend\r\n"+rest) // a refusal can cut it short
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	a.must(err)
	body, err := io.ReadAll(resp.Body)
	a.must(err)

	route := a.routes[path]
	err = openapi3filter.ValidateResponse(a.t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: &openapi3filter.RequestValidationInput{Request: &http.Request{Method: route.Method}, Route: route},
		Status:                 resp.StatusCode,
		Header:                 resp.Header,
		Body:                   io.NopCloser(bytes.NewReader(body)),
		Options:                &openapi3filter.Options{IncludeResponseStatus: true},
	})
	if err != nil {
		a.t.Fatalf("%s: %d %s: %v", line, resp.StatusCode, body, err)
	}
	documented := route.Operation.Responses.Status(resp.StatusCode).Value
	if documented.Content == nil && len(body) > 0 {
		a.t.Errorf("%s: %d has the undocumented body %q", line, resp.StatusCode, body)
	}
	expected := []string{"Connection", "Content-Length", "Content-Type", "Date", "Vary"}
	for name := range documented.Headers {
		expected = append(expected, http.CanonicalHeaderKey(name))
	}
	for name := range resp.Header {
		if !slices.Contains(expected, name) {
			a.t.Errorf("%s: %d has the undocumented header %s", line, resp.StatusCode, name)
		}
		delete(a.unseen, fmt.Sprint(path, " ", resp.StatusCode, " ", name))
	}
	delete(a.unseen, fmt.Sprint(path, " ", resp.StatusCode))
	return resp.StatusCode
}

// dialAsNobody changes the user of one thread and changes it back. Letting the
// thread end instead would kill any daemon that was started from it.
func (a *audit) dialAsNobody(socket string) net.Conn {
	runtime.LockOSThread()
	become := func(uid uintptr) {
		const keep = ^uintptr(0)
		if _, _, errno := syscall.RawSyscall(syscall.SYS_SETRESUID, keep, uid, keep); errno != 0 {
			a.t.Fatal(errno)
		}
	}
	become(65534)
	conn, err := net.Dial("unix", socket)
	become(0)
	runtime.UnlockOSThread()
	a.must(err)
	return conn
}

func (a *audit) want(status, got int) {
	a.t.Helper()
	if got != status {
		a.t.Errorf("got %d, want %d", got, status)
	}
}

func (a *audit) must(err error) {
	a.t.Helper()
	if err != nil {
		a.t.Fatal(err)
	}
}
