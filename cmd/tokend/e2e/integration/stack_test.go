//go:build integration

package integration

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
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
	config         config
	proxy          endpoint
	daemon         *rig.Process
	flags          []string // the daemon's, to start it again
	plain, admin   string   // the tokens "plain", with no scope, and "root", with "admin" and "read"
	listen         string   // the daemon's TCP address, if the proxy needs one
	serviceAddress string
	requests       chan forwarded
	service        atomic.Pointer[http.HandlerFunc]
}

// forwarded is a request as the service got it.
type forwarded struct {
	target string
	header http.Header
	body   string
}

// newStack runs an example after making edits, which are old, new pairs.
func newStack(t *testing.T, c config, edits ...string) *stack {
	s := newStackWithoutProxy(t, c)
	s.startProxy(edits...)
	return s
}

func newStackWithoutProxy(t *testing.T, c config) *stack {
	s := &stack{sandbox: newSandbox(t), config: c, requests: make(chan forwarded, 1)}
	s.plain, s.admin = s.Must("create", "plain"), s.Must("create", "root", "--scope", "admin,read")

	// A proxy that can use the socket must work without the flags for TCP.
	s.flags = []string{"--guess-rate", "1"}
	if c.program == "traefik" {
		s.listen = freePort(t)
		s.flags = append(s.flags, "--listen", s.listen, "--client-address-header", "X-Forwarded-For")
	}
	s.daemon = s.StartDaemon(s.flags...)

	s.setService(s.record)
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		(*s.service.Load())(w, r)
	}))
	t.Cleanup(service.Close)
	s.serviceAddress = service.Listener.Addr().String()
	return s
}

func (s *stack) startProxy(edits ...string) {
	s.T.Helper()
	edits = append(edits, docService, s.serviceAddress)
	switch c := s.config; c.program {
	case "nginx":
		s.proxy = s.startNginx(c.file, append(edits, docIncludes, filepath.Join(s.Dir, "tokend.d"))...)
	case "haproxy":
		s.proxy = s.startHAProxy(c.file, edits...)
	case "traefik":
		must(s.T, s.daemon.WaitListening("tcp", s.listen))
		s.proxy = s.startTraefik(c.file, append(edits, docListen, s.listen)...)
	default:
		s.proxy = s.startCaddy(c.program, c.file, edits...)
	}
}

// startNginxWith starts the proxy with text in the directory that its server block includes.
func (s *stack) startNginxWith(text string, edits ...string) {
	s.T.Helper()
	must(s.T, os.Mkdir(filepath.Join(s.Dir, "tokend.d"), 0o700))
	s.WriteFile("tokend.d/added.conf", text)
	s.startProxy(edits...)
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
// fails the test if that included a credential or a forged header.
func (s *stack) lastRequest() (v forwarded, arrived bool) {
	s.T.Helper()
	select {
	case v = <-s.requests:
	default:
		return forwarded{}, false
	}
	v.wantNothingOfTheClients(s.T)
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
	if !slices.Equal(v.cgi("X_TOKEN_ID"), wantID) || !slices.Equal(v.cgi("X_TOKEN_SCOPES"), wantScopes) ||
		len(v.cgi("X_TOKEN_OWNER")) != len(wantID) || v.cgi("X_TOKEN_EXPIRES") != nil {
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
	contentType := r.header.Get("Content-Type")
	if err != nil || body.Error != reason || contentType != "application/json" {
		s.T.Errorf("want the reason %q in JSON, got %q as %q", reason, r.body, contentType)
	}
	return r
}

func basic(id, secret string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(id+":"+secret))
}

// wantNothingOfTheClients checks that a request holds no credential, and no value that a test forged.
func (v forwarded) wantNothingOfTheClients(t *testing.T) {
	t.Helper()
	seen := fmt.Sprint(v.target, v.header)
	if strings.Contains(seen, "tkd_") || strings.Contains(seen, "forged") ||
		v.cgi("AUTHORIZATION") != nil || v.cgi("X_API_KEY") != nil {
		t.Errorf("the service saw a credential or a forged header: %s", seen)
	}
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
