package api

import (
	"bytes"
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tokend/tokend/api/internal/authheader"
	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/verifycache"
)

// The causes that the log adds to the reason "invalid". The caller is told none of them.
const (
	causeNone      = "no credential"
	causeSeveral   = "several credentials"
	causeMalformed = "malformed credential"
)

// auth serves /v1/auth.
func (s *Server) auth(c call) bool {
	var cache optionsCache
	if c.batch != nil {
		cache = c.batch.queries
	}
	o, err := cache.parse(c.Query, parseQuery)
	if err != nil {
		s.reject(c, http.StatusBadRequest, err.Error())
		return true
	}
	return s.answerProxy(c, &o)
}

// envoy serves /v1/envoy/SCOPES/…, where all after SCOPES is the client's and is ignored.
func (s *Server) envoy(c call) bool {
	var cache optionsCache
	if c.batch != nil {
		cache = c.batch.envoyScopes
	}
	list, _, _ := bytes.Cut(c.Path[len(envoyPrefix):], []byte("/"))
	o, err := cache.parse(list, parseEnvoyScopes)
	if err != nil {
		s.reject(c, http.StatusBadRequest, err.Error())
		return true
	}
	// The query is the client's, so Envoy asks for a body with a header.
	body, lines := c.Header("X-Token-Body")
	o.jsonBody = lines == 1 && string(body) == "json"
	return s.answerProxy(c, &o)
}

func (s *Server) answerProxy(c call, o *authOptions) bool {
	credential, cause := findCredential(c.Request, o.header)
	request := verifycache.Request{
		ID: string(credential.ID), Secret: credential.Secret, Whole: credential.Whole, Basic: credential.Basic,
		Scopes: o.scopes, Address: o.address,
	}
	if !o.hasAddress {
		request.Address = s.clientAddress(c.Request)
	}
	verdict, ok := s.check(c, request, cause)
	if !ok {
		return false
	}
	h := c.reply
	h.Status = describe(h, verdict, o.challenge, o.scopes)
	if !verdict.Accepted() {
		h.AddHeader("X-Token-Reason", string(verdict.Reason))
		if o.jsonBody {
			writeJSON(c, h.Status, wire.Problem{Error: string(verdict.Reason)})
		}
		return true
	}
	// Never empty, because some proxies then keep a client's own copy of the header.
	h.AddHeader("X-Token-Id", verdict.Entry.ID())
	h.AddHeader("X-Token-Scopes", cmp.Or(verdict.Entry.Scopes(), "-"))
	if expires := verdict.Entry.Expires(); !expires.IsZero() {
		var text [len(time.RFC3339Nano)]byte
		h.AddHeader("X-Token-Expires", string(expires.AppendFormat(text[:0], time.RFC3339Nano)))
	}
	return true
}

// findCredential returns the request's one credential, from the named header if
// a name is given. Otherwise it returns the zero Credential, and why.
func findCredential(r *transport.Request, header string) (c authheader.Value, cause string) {
	var count int
	switch {
	case header == "":
		var key authheader.Value
		var keys int
		c, count = parseHeader(r, "Authorization", authheader.ParseAuthorization)
		if key, keys = parseHeader(r, "X-Api-Key", authheader.ParseAPIKey); count == 0 {
			c = key
		} else if count == 1 && keys == 1 {
			if one, same := authheader.Same(c, key); same {
				return one, ""
			}
		}
		count += keys
	case strings.EqualFold(header, "Authorization"):
		c, count = parseHeader(r, header, authheader.ParseAuthorization)
	default:
		c, count = parseHeader(r, header, authheader.ParseAnyForm)
	}
	switch {
	case count == 0:
		return authheader.Value{}, causeNone
	case count > 1:
		return authheader.Value{}, causeSeveral
	case c.IsZero():
		return c, causeMalformed
	}
	return c, ""
}

// parseHeader counts a header's lines, and parses it if there is just one.
func parseHeader(r *transport.Request, name string, parse func([]byte) authheader.Value) (c authheader.Value, count int) {
	value, count := r.Header(name)
	if count == 1 {
		c = parse(value)
	}
	return c, count
}

// describe sets the headers that go with a verdict, and returns its status.
func describe(h *transport.Reply, verdict verifycache.Verdict, challenge string, scopes []string) int {
	h.AddHeader("Cache-Control", "no-store") // a cached 200 would outlive a revocation
	if limit := verdict.Limit; limit.Size > 0 {
		var digits [20]byte
		h.AddHeader(wire.LimitHeader, string(strconv.AppendInt(digits[:0], limit.Size, 10)))
		h.AddHeader(wire.RemainingHeader, string(strconv.AppendInt(digits[:0], limit.Remaining, 10)))
	}
	status := wire.StatusOf(verdict.Reason)
	switch {
	case status == http.StatusUnauthorized:
		h.AddHeader("WWW-Authenticate", challenge)
	case verdict.Reason == verifycache.LacksScope:
		h.AddHeader("WWW-Authenticate", wire.ScopeChallenge(scopes))
	case status == http.StatusTooManyRequests:
		h.AddHeader("Retry-After", wire.RetryAfter(verdict.Limit.RetryAfter))
	}
	return status
}
