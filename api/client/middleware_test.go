package client

import (
	"bytes"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
)

var bearer = http.Header{"Authorization": {"Bearer hunter2"}}

var accept = answerInHeaders(200, "X-Token-Id", "ci", "X-Token-Scopes", "deploy read")

func refuse(status int, reason string) http.HandlerFunc {
	return answerInHeaders(status, "X-Token-Reason", reason)
}

// through sends a request with header through guards, outermost first. It returns
// the reply, and the request as the handler got it or nil.
func through(header http.Header, guards ...func(http.Handler) http.Handler) (w *httptest.ResponseRecorder, got *http.Request) {
	var handler http.Handler = http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { got = r })
	for i := range guards {
		handler = guards[len(guards)-1-i](handler)
	}
	r := httptest.NewRequest("GET", "/", nil)
	r.Header = header
	w = httptest.NewRecorder()
	handler.ServeHTTP(w, r)
	return w, got
}

func TestHandlerGetsIdentityAndNoCredential(t *testing.T) {
	for name, value := range map[string]string{"Authorization": "Basic Y2k6aHVudGVyMg==", "X-Api-Key": "ci:hunter2"} {
		c, _ := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			r.Header.Del("User-Agent")
			if r.RequestURI != "/v1/auth?scope=deploy" || !reflect.DeepEqual(r.Header, http.Header{name: {value}}) {
				t.Errorf("the daemon was asked %s with %v", r.RequestURI, r.Header)
			}
			accept(w, r)
		})
		header := http.Header{name: {value}, "Accept": {"*/*"}, "X-Token-Id": {"root"}, "X_token.scopes": {"admin"}, "X-Token-Owner": {"root"}, "X-Token-Later": {"x"}}
		_, r := through(header, c.Require("deploy"))
		if r == nil {
			t.Fatalf("%s: the handler did not run", name)
		}
		if identity, ok := FromContext(r.Context()); !ok || identity.ID != "ci" {
			t.Errorf("the identity is %v", identity)
		}
		if !reflect.DeepEqual(r.Header, http.Header{"Accept": {"*/*"}}) || len(header) != 6 {
			t.Errorf("the handler's headers are %v, and the caller's %v", r.Header, header)
		}
	}
	if _, ok := FromContext(t.Context()); ok {
		t.Error("an unguarded context has an identity")
	}
}

func TestWhatCannotBeACredentialIsNotSent(t *testing.T) {
	c, _ := clientOf(t, accept)
	for _, header := range []http.Header{
		{},
		{"Authorization": {"Bearer a\r\nX-Forwarded-For: 10.0.0.1"}},
		{"Authorization": {strings.Repeat("x", 100_000)}},
		{"Authorization": {"Bearer a", "Bearer a"}},
		{"X-Api-Key": {"a", "a"}},
	} {
		if w, r := through(header, c.Require()); r != nil || w.Code != 401 || w.Header().Get("WWW-Authenticate") != `Bearer realm="tokend"` {
			t.Errorf("%v: got %d, %v", header, w.Code, w.Header())
		}
	}
	if w, _ := through(nil, c.RequireWith(RequireOptions{Basic: true})); w.Header().Get("WWW-Authenticate") != `Basic realm="tokend"` {
		t.Errorf("got %v", w.Header())
	}
}

func TestDenials(t *testing.T) {
	var logged bytes.Buffer // the default slog logger writes through package log
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)

	for _, want := range []struct {
		daemon http.HandlerFunc
		status int
		header string
	}{
		{refuse(401, "expired"), 401, "WWW-Authenticate"},
		{refuse(403, "scope"), 403, "WWW-Authenticate"},
		{refuse(403, "address"), 403, "Content-Type"},
		{refuse(429, "rate"), 429, "Retry-After"},
		{refuse(429, "busy"), 429, "Retry-After"},
		{refuse(503, "unavailable"), 503, "Content-Type"},
		{answer(503, `{"error": "too many connections"}`), 503, "Content-Type"},
		{answer(200, "hunter2"), 503, "Content-Type"},
	} {
		logged.Reset()
		c, _ := clientOf(t, want.daemon)
		w, r := through(bearer, c.Require())
		if r != nil || w.Code != want.status || w.Header().Get(want.header) == "" {
			t.Errorf("got %d, %v; want %d with %s", w.Code, w.Header(), want.status, want.header)
		}
		if (logged.Len() > 0) != (want.status == 503) || strings.Contains(logged.String(), "hunter2") {
			t.Errorf("%d logged %q", want.status, &logged)
		}
	}
}

func TestNestedGuards(t *testing.T) {
	var asked atomic.Int32
	c, _ := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		accept(w, r)
	})
	if _, r := through(bearer, c.Require(), c.Require("read", "deploy")); r == nil || asked.Load() != 1 {
		t.Errorf("handler ran: %t; the daemon was asked %d times", r != nil, asked.Load())
	}
	if w, r := through(bearer, c.Require(), c.Require("read", "admin")); r != nil || w.Code != 403 {
		t.Errorf("a scope that the inner guard needs is lacking, but got %d", w.Code)
	}
	other, _ := clientOf(t, accept)
	if w, r := through(bearer, c.Require(), other.Require()); r != nil || w.Code != 401 {
		t.Errorf("another daemon's verdict got %d", w.Code)
	}
}

func TestNamedHeaderLeavesAuthorizationToTheHandler(t *testing.T) {
	c, _ := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery != "header=private-token" || r.Header.Get("Private-Token") != "T" || r.Header.Get("Authorization") != "" {
			t.Errorf("the daemon was asked %s with %v", r.RequestURI, r.Header)
		}
		accept(w, r)
	})
	header := http.Header{"Private-Token": {"T"}, "Private_token": {"U"}, "Authorization": {"Bearer jwt"}, "X~token~id": {"root"}}
	guard := c.RequireWith(RequireOptions{Header: "private-token"})
	if _, r := through(header, guard, c.Require("read"), guard); r == nil || !reflect.DeepEqual(r.Header, http.Header{"Authorization": {"Bearer jwt"}}) {
		t.Errorf("the handler got %v", r)
	}
}

func TestAddressIsSentOnlyWhereTheProgramSays(t *testing.T) {
	unknown := func(*http.Request) netip.Addr { return netip.Addr{} }
	for want, address := range map[string]func(*http.Request) netip.Addr{"": nil, "address=192.0.2.1": RemoteAddress, "address=": unknown} {
		c, _ := clientOf(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.RawQuery != want || r.Header.Get("X-Forwarded-For") != "" {
				t.Errorf("the daemon was asked %s with %v, want %q", r.RequestURI, r.Header, want)
			}
			accept(w, r)
		})
		if _, r := through(http.Header{"X-Api-Key": {"T"}, "X-Forwarded-For": {"10.0.0.1"}}, c.RequireWith(RequireOptions{Address: address})); r == nil {
			t.Errorf("%q: the handler did not run", want)
		}
	}
}
