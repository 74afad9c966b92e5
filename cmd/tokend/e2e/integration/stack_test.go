//go:build integration

package integration

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

// A stack is a proxy in front of a service that notes what reaches it.
type stack struct {
	sandbox
	proxy        endpoint
	daemon       *rig.Process
	flags        []string // the daemon's, to start it again
	plain, admin string   // the tokens "plain", with no scope, and "root", with "admin" and "read"
	requests     chan forwarded
}

// forwarded is a request as the service got it.
type forwarded struct {
	target string
	header http.Header
	body   string
}

func newStack(t *testing.T, start proxyStarter) *stack {
	s := &stack{sandbox: newSandbox(t), requests: make(chan forwarded, 1)}
	s.plain, s.admin = s.run("create", "plain"), s.run("create", "root", "--scope", "admin,read")
	listen := freePort(t)
	s.flags = []string{"--listen", listen, "--guess-rate", "1", "--client-address-header", "X-Forwarded-For"}
	s.daemon = s.serve(s.flags...)
	must(t, s.daemon.WaitListening("tcp", listen))

	service := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			t.Error(err)
		}
		select {
		case s.requests <- forwarded{r.RequestURI, r.Header, string(body)}:
		default:
			t.Errorf("an extra request for %s reached the service", r.RequestURI)
		}
	}))
	t.Cleanup(service.Close)
	s.proxy = start(s.sandbox, listen, service.Listener.Addr().String())
	return s
}

// lastRequest returns what the last request showed the service, if it got there. It
// fails the test if that included a credential.
func (s *stack) lastRequest() (v forwarded, arrived bool) {
	s.t.Helper()
	select {
	case v = <-s.requests:
	default:
		return forwarded{}, false
	}
	if seen := fmt.Sprint(v.target, v.header); strings.Contains(seen, "tkd_") || v.cgi("AUTHORIZATION") != nil || v.cgi("X_API_KEY") != nil {
		s.t.Errorf("the service saw a credential: %s", seen)
	}
	return v, true
}

// wantForwarded checks that a request reached the service as id, or as nobody if that is empty.
func (s *stack) wantForwarded(r response, id, scopes string) forwarded {
	s.t.Helper()
	r.want(s.t, http.StatusOK)
	v, arrived := s.lastRequest()
	if !arrived {
		s.t.Fatal("200 came from the proxy, not the service")
	}
	wantID, wantScopes := []string{id}, []string{scopes}
	if id == "" {
		wantID, wantScopes = nil, nil
	}
	if !slices.Equal(v.cgi("X_TOKEN_ID"), wantID) || !slices.Equal(v.cgi("X_TOKEN_SCOPES"), wantScopes) || v.cgi("X_TOKEN_EXPIRES") != nil {
		s.t.Errorf("%s: want id %q and scopes %q, but the service saw %v", v.target, id, scopes, v.header)
	}
	return v
}

// wantBlocked checks that a request got one of statuses and never reached the service.
func (s *stack) wantBlocked(r response, statuses ...int) response {
	s.t.Helper()
	if v, arrived := s.lastRequest(); arrived || !slices.Contains(statuses, r.status) {
		s.t.Errorf("got %d, want one of %v; the service saw %q", r.status, statuses, v.target)
	}
	return r
}

func basic(id, secret string) string {
	return "Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(id+":"+secret))
}

var punctuation = regexp.MustCompile(`[-_.]`)

// cgi returns every value that a CGI or PHP program could find under name.
func (v forwarded) cgi(name string) (values []string) {
	for key, each := range v.header {
		if strings.ToUpper(punctuation.ReplaceAllString(key, "_")) == name {
			values = append(values, each...)
		}
	}
	return values
}
