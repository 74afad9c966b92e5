package admin

import (
	"net/http"
	"strconv"

	"github.com/tokend/tokend/api/internal/authheader"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/verifycache"
)

var refusalTexts = map[verifycache.Reason]string{
	verifycache.Invalid:      `invalid token; send an issuer's as "Authorization: Bearer TOKEN"`,
	verifycache.Expired:      "the token is expired",
	verifycache.Disabled:     "the token is disabled",
	verifycache.WrongAddress: "the token cannot be used from this address; a unix socket has none",
	verifycache.LacksScope:   "the token is no issuer",
	verifycache.RateLimited:  "the issuer has used up its rate",
	verifycache.Busy:         "too busy to check the token",
}

// authenticate verifies the request's issuer, and sets the headers of its rate.
//
// The issuer's address is that of the TCP connection. No header is trusted for it,
// so over a unix socket the address is unknown.
func (s *Server) authenticate(conn connection, h http.Header, r *http.Request) (manage.Caller, *reply) {
	var credential authheader.Value
	if values := r.Header.Values("Authorization"); len(values) == 1 {
		credential = authheader.ParseAuthorization([]byte(values[0]))
	}
	if credential.Basic { // a browser sends this by itself, whichever site asks it to
		credential = authheader.Value{}
	}
	address := conn.peer().Address().Addr()
	verdict := s.verifier.Check(conn.work, verifycache.Request{
		ID: string(credential.ID), Secret: credential.Secret, Whole: credential.Whole, Address: address, Issuer: true,
	})

	if limit := verdict.Limit; limit.Size > 0 {
		h.Set(wire.LimitHeader, strconv.FormatInt(limit.Size, 10))
		h.Set(wire.RemainingHeader, strconv.FormatInt(limit.Remaining, 10))
	}
	if verdict.Accepted() {
		return manage.Caller{Entry: verdict.Entry, Key: verdict.Key, Address: address}, nil
	}
	status := wire.StatusOf(verdict.Reason)
	refusal := problem(status, refusalTexts[verdict.Reason])
	switch status {
	case http.StatusTooManyRequests:
		h.Set("Retry-After", wire.RetryAfter(verdict.Limit.RetryAfter))
	case http.StatusServiceUnavailable:
		refusal = unavailable(s.store.Status().Err)
	}
	refusal.reason = verdict.Reason
	return manage.Caller{}, new(refusal.to(verdict.Subject))
}
