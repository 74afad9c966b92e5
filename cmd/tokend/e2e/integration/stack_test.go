//go:build integration

package integration

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// A stack is tokend, a proxy, and a service that records what reaches it.
type stack struct {
	sandbox
	config       config
	proxy        endpoint
	daemon       *rig.Process
	flags        []string // the daemon's, to start it again
	plain, admin string   // the tokens "plain", with no scope, and "root", with "admin" and "read"
	requests     chan forwarded
	service      atomic.Pointer[http.HandlerFunc]
}

// forwarded is a request as the service got it.
type forwarded struct {
	target string
	header http.Header
	body   string
}

// newStack runs an example after making edits, which are old, new pairs.
func newStack(t *testing.T, c config, edits ...string) *stack {
	s := &stack{sandbox: newSandbox(t), config: c, requests: make(chan forwarded, 1)}
	s.plain, s.admin = s.Must("create", "plain"), s.Must("create", "root", "--scope", "admin,read", "--scheme", "sha256")

	// nginx and Caddy must work with the daemon's default flags.
	listen := freePort(t)
	s.flags = []string{"--guess-rate", "1"}
	if c.program == "traefik" {
		s.flags = append(s.flags, "--listen", listen, "--client-address-header", "X-Forwarded-For")
	}
	s.daemon = s.StartDaemon(s.flags...)

	s.setService(s.record)
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { (*s.service.Load())(w, r) }))
	t.Cleanup(service.Close)

	edits = append(edits, docService, service.Listener.Addr().String())
	switch c.program {
	case "nginx":
		s.proxy = s.startNginx(c.file, edits...)
	case "traefik":
		must(t, s.daemon.WaitListening("tcp", listen))
		s.proxy = s.startTraefik(c.file, append(edits, docListen, listen)...)
	default:
		s.proxy = s.startCaddy(c.program, c.file, edits...)
	}
	return s
}

// setService replaces the service behind the proxy.
func (s *stack) setService(handler http.HandlerFunc) { s.service.Store(&handler) }

// record is the service that a stack starts with.
func (s *stack) record(_ http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		s.T.Error(err)
	}
	select {
	case s.requests <- forwarded{r.RequestURI, r.Header, string(body)}:
	default:
		s.T.Errorf("an extra request for %s reached the service", r.RequestURI)
	}
}

// lastRequest returns what the last request showed the service, if it got there. It
// fails the test if that included a credential.
func (s *stack) lastRequest() (v forwarded, arrived bool) {
	s.T.Helper()
	select {
	case v = <-s.requests:
	default:
		return forwarded{}, false
	}
	if seen := fmt.Sprint(v.target, v.header); strings.Contains(seen, "tkd_") || v.cgi("AUTHORIZATION") != nil || v.cgi("X_API_KEY") != nil {
		s.T.Errorf("the service saw a credential: %s", seen)
	}
	return v, true
}

// wantForwarded checks that a request reached the service as id, or as nobody if that is empty.
func (s *stack) wantForwarded(r response, id, scopes string) forwarded {
	s.T.Helper()
	r.want(s.T, http.StatusOK)
	v, arrived := s.lastRequest()
	if !arrived {
		s.T.Fatal("200 came from the proxy, not the service")
	}
	wantID, wantScopes := []string{id}, []string{scopes}
	if id == "" {
		wantID, wantScopes = nil, nil
	}
	if !slices.Equal(v.cgi("X_TOKEN_ID"), wantID) || !slices.Equal(v.cgi("X_TOKEN_SCOPES"), wantScopes) || v.cgi("X_TOKEN_EXPIRES") != nil {
		s.T.Errorf("%s: want id %q and scopes %q, but the service saw %v", v.target, id, scopes, v.header)
	}
	return v
}

// wantBlocked checks that a request got one of statuses and never reached the service.
func (s *stack) wantBlocked(r response, statuses ...int) response {
	s.T.Helper()
	if v, arrived := s.lastRequest(); arrived || !slices.Contains(statuses, r.status) {
		s.T.Errorf("got %d, want one of %v; the service saw %q", r.status, statuses, v.target)
	}
	return r
}

// wantRefused is wantBlocked for one status, with the reason in a JSON body.
func (s *stack) wantRefused(r response, status int, reason string) response {
	s.T.Helper()
	s.wantBlocked(r, status)
	var body struct{ Error string }
	err := json.Unmarshal([]byte(r.body), &body)
	if contentType := r.header.Get("Content-Type"); err != nil || body.Error != reason || contentType != "application/json" {
		s.T.Errorf("want the reason %q in JSON, got %q as %q", reason, r.body, contentType)
	}
	return r
}

func basic(id, secret string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(id+":"+secret))
}

var punctuation = regexp.MustCompile(`[^A-Za-z0-9]`)

// cgi returns every value that a CGI or PHP program could find under name.
func (v forwarded) cgi(name string) (values []string) {
	for key, each := range v.header {
		if strings.ToUpper(punctuation.ReplaceAllString(key, "_")) == name {
			values = append(values, each...)
		}
	}
	return values
}
