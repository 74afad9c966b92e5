package api

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/valyala/fasthttp"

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
func (s *Server) auth(ctx *fasthttp.RequestCtx) {
	_, query, _ := bytes.Cut(ctx.Request.Header.RequestURI(), []byte("?"))
	d, err := parseQuery(string(query))
	if err != nil {
		s.reject(ctx, fasthttp.StatusBadRequest, err.Error())
		return
	}
	s.answerProxy(ctx, d)
}

// envoy serves /v1/envoy/SCOPES/…, where all after SCOPES is the client's and is ignored.
func (s *Server) envoy(ctx *fasthttp.RequestCtx) {
	list := ctx.Request.Header.RequestURI()[len(envoyPrefix):]
	if end := bytes.IndexAny(list, "/?"); end >= 0 {
		list = list[:end]
	}
	d := demand{challenge: bearerChallenge}
	if string(list) != "-" {
		if err := d.require(string(list)); err != nil {
			s.reject(ctx, fasthttp.StatusBadRequest, `bad SCOPES in the path ("-" means none): `+err.Error())
			return
		}
	}
	s.answerProxy(ctx, d)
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

func (s *Server) answerProxy(ctx *fasthttp.RequestCtx, d demand) {
	id, secret := credential(&ctx.Request.Header)
	verdict := s.judge(s.peerOf(ctx), string(id), secret, d.scopes)
	h := &ctx.Response.Header
	h.SetStatusCode(describe(h, verdict.Reason, d.challenge))
	if !verdict.Accepted() {
		h.Set("X-Token-Reason", string(verdict.Reason))
		return
	}
	// Never empty, because some proxies then keep a client's own copy of the header.
	h.Set("X-Token-Id", verdict.Entry.ID())
	h.Set("X-Token-Scopes", cmp.Or(verdict.Entry.Scopes(), "-"))
	if expires := verdict.Entry.Expires(); !expires.IsZero() {
		h.Set("X-Token-Expires", expires.Format(time.RFC3339Nano))
	}
}

// credential returns the request's one credential. With none or several it
// returns an empty secret, which is never right.
func credential(h *fasthttp.RequestHeader) (id, secret []byte) {
	count := 0
	for _, value := range h.PeekAll("Authorization") {
		id, secret, _ = wire.ParseAuthorization(value)
		count++
	}
	for _, value := range h.PeekAll("X-Api-Key") {
		id, secret, _ = wire.ParseAPIKey(value)
		count++
	}
	if count != 1 {
		return nil, nil
	}
	return id, secret
}

// describe sets the headers that go with a verdict, and returns its status.
func describe(h *fasthttp.ResponseHeader, reason verifycache.Reason, challenge string) int {
	h.Set("Cache-Control", "no-store") // a cached 200 would outlive a revocation
	switch reason {
	case verifycache.Accepted:
		return fasthttp.StatusOK
	case verifycache.Invalid, verifycache.Expired, verifycache.Disabled:
		h.Set("WWW-Authenticate", challenge)
		return fasthttp.StatusUnauthorized
	case verifycache.LacksScope:
		return fasthttp.StatusForbidden
	case verifycache.Busy:
		h.Set("Retry-After", "1")
		return fasthttp.StatusTooManyRequests
	}
	return fasthttp.StatusServiceUnavailable
}
