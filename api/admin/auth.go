package admin

import (
	"net/http"
	"strconv"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/verifycache"
)

// authenticate verifies the request's issuer, and sets the headers of its rate.
//
// The issuer's address is that of the TCP connection. No header is trusted for it,
// so over a unix socket the address is unknown.
func (s *Server) authenticate(conn connection, h http.Header, r *http.Request) (manage.Caller, *reply) {
	var credential wire.Credential
	if values := r.Header.Values("Authorization"); len(values) == 1 {
		credential = wire.ParseAuthorization([]byte(values[0]))
	}
	if credential.Basic { // a browser sends this by itself, whichever site asks it to
		credential = wire.Credential{}
	}
	address := conn.peer().Address().Addr()
	verdict := s.verifier.Check(conn.work, verifycache.Request{
		ID: string(credential.ID), Secret: credential.Secret, Whole: credential.Whole, Address: address, Issuer: true,
	})

	if quota := verdict.Quota; quota.Limit > 0 {
		h.Set(wire.LimitHeader, strconv.Itoa(quota.Limit))
		h.Set(wire.RemainingHeader, strconv.Itoa(quota.Remaining))
	}
	var refusal reply
	switch verdict.Reason {
	case verifycache.Accepted:
		return manage.Caller{Entry: verdict.Entry, Key: verdict.Key, Address: address}, nil
	case verifycache.Invalid:
		refusal = problem(http.StatusUnauthorized, `invalid token; send an issuer's as "Authorization: Bearer TOKEN"`)
	case verifycache.Expired, verifycache.Disabled:
		refusal = problem(http.StatusUnauthorized, "the token is "+string(verdict.Reason))
	case verifycache.WrongAddress:
		refusal = problem(http.StatusForbidden, "the token cannot be used from this address; a unix socket has none")
	case verifycache.LacksScope:
		refusal = problem(http.StatusForbidden, "the token is no issuer")
	case verifycache.RateLimited:
		h.Set("Retry-After", wire.RetryAfter(verdict.Quota.RetryAfter))
		refusal = problem(http.StatusTooManyRequests, "the issuer has used up its rate")
	case verifycache.Busy:
		h.Set("Retry-After", "1")
		refusal = problem(http.StatusTooManyRequests, "too busy to check the token")
	default:
		refusal = unavailable(s.store.Status().Err)
	}
	refusal.reason = verdict.Reason
	return manage.Caller{}, new(refusal.to(verdict.Subject))
}
