package api

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	bearerChallenge = `Bearer realm="tokend"`
	basicChallenge  = `Basic realm="tokend"`
)

// A demand is what a proxy asks of a credential.
type demand struct {
	scopes    []string
	challenge string
}

// auth serves /v1/auth.
func (s *Server) auth(c call) bool {
	d, err := parseQuery(string(c.Query))
	if err != nil {
		s.reject(c, http.StatusBadRequest, err.Error())
		return true
	}
	return s.answerProxy(c, d)
}

// envoy serves /v1/envoy/SCOPES/…, where all after SCOPES is the client's and is ignored.
func (s *Server) envoy(c call) bool {
	list := c.Path[len(envoyPrefix):]
	if end := bytes.IndexByte(list, '/'); end >= 0 {
		list = list[:end]
	}
	d := demand{challenge: bearerChallenge}
	if string(list) != "-" {
		if err := d.require(string(list)); err != nil {
			s.reject(c, http.StatusBadRequest, `bad SCOPES in the path ("-" means none): `+err.Error())
			return true
		}
	}
	return s.answerProxy(c, d)
}

// parseQuery understands all of a query or none, so that a typo cannot drop a scope.
func parseQuery(query string) (demand, error) {
	d := demand{challenge: bearerChallenge}
	for pair := range strings.SplitSeq(query, "&") {
		name, value, _ := strings.Cut(pair, "=")
		value, err := url.QueryUnescape(value)
		switch {
		case pair == "":
		case name == "scope":
			if err != nil {
				return d, errors.New(`the parameter "scope" has a bad percent-escape`)
			}
			if err := d.require(value); err != nil {
				return d, fmt.Errorf(`the parameter "scope": %w`, err)
			}
		case name == "challenge" && value == "basic":
			d.challenge = basicChallenge
		case name == "challenge" && value == "bearer":
			d.challenge = bearerChallenge
		case name == "challenge":
			return d, errors.New(`the parameter "challenge" must be basic or bearer`)
		default:
			return d, fmt.Errorf(`unknown parameter%s; there are only "scope" and "challenge"`, mention(name))
		}
	}
	return d, nil
}

// require adds a comma-separated list of scopes.
func (d *demand) require(list string) error {
	for scope := range strings.SplitSeq(list, ",") {
		if err := shadow.CheckScope(scope); err != nil {
			return err
		}
		d.scopes = append(d.scopes, scope)
	}
	return nil
}

var nameLike = regexp.MustCompile(`^[A-Za-z0-9_.\[\]-]{1,20}$`)

// mention quotes a caller's word for an error, unless it looks more like a misplaced secret.
func mention(name string) string {
	if !nameLike.MatchString(name) {
		return ""
	}
	return ` "` + name + `"`
}

func (s *Server) answerProxy(c call, d demand) bool {
	id, secret := credential(c.Request)
	verdict, ok := s.check(c, string(id), secret, d.scopes)
	if !ok {
		return false
	}
	h := c.reply
	h.Status = describe(h, verdict.Reason, d.challenge)
	if !verdict.Accepted() {
		h.AddHeader("X-Token-Reason", string(verdict.Reason))
		return true
	}
	// Never empty, because some proxies then keep a client's own copy of the header.
	h.AddHeader("X-Token-Id", verdict.Entry.ID())
	h.AddHeader("X-Token-Scopes", cmp.Or(verdict.Entry.Scopes(), "-"))
	if expires := verdict.Entry.Expires(); !expires.IsZero() {
		h.AddHeader("X-Token-Expires", expires.Format(time.RFC3339Nano))
	}
	return true
}

// credential returns the request's one credential. With none or several it
// returns an empty secret, which is never right.
func credential(r *transport.Request) (id, secret []byte) {
	count := 0
	for _, value := range r.Headers("Authorization") {
		id, secret, _ = wire.ParseAuthorization(value)
		count++
	}
	for _, value := range r.Headers("X-Api-Key") {
		id, secret, _ = wire.ParseAPIKey(value)
		count++
	}
	if count != 1 {
		return nil, nil
	}
	return id, secret
}

// describe sets the headers that go with a verdict, and returns its status.
func describe(h *transport.Reply, reason verifycache.Reason, challenge string) int {
	h.AddHeader("Cache-Control", "no-store") // a cached 200 would outlive a revocation
	switch reason {
	case verifycache.Accepted:
		return http.StatusOK
	case verifycache.Invalid, verifycache.Expired, verifycache.Disabled:
		h.AddHeader("WWW-Authenticate", challenge)
		return http.StatusUnauthorized
	case verifycache.LacksScope:
		return http.StatusForbidden
	case verifycache.Busy:
		h.AddHeader("Retry-After", "1")
		return http.StatusTooManyRequests
	}
	return http.StatusServiceUnavailable
}
