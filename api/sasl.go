package api

import (
	"github.com/tokend/tokend/api/internal/saslauthd"
	"github.com/tokend/tokend/verifycache"
)

// saslauthd answers a request in that daemon's protocol.
func (s *Server) saslauthd(c call) bool {
	request := c.Saslauthd
	// Without an id the verifier would accept a token alone, and the mail server
	// would let in a user with no name. An empty secret is never correct.
	var cause string
	if len(request.Login) == 0 {
		request.Password, cause = nil, "no login"
	}
	// The service is always required as a scope. One that is empty or no valid
	// scope is held by no token.
	verdict, ok := s.check(c, verifycache.Request{
		ID: string(request.ID()), Secret: request.Password, Scopes: []string{string(request.Service)},
	}, cause)
	if ok {
		c.reply.Body = appendSaslauthdReply(c.reply.Body, verdict.Reason)
	}
	return ok
}

// appendSaslauthdReply says NO only where trying again would not help, since a mail
// client that gets it asks its user for a new password.
func appendSaslauthdReply(reply []byte, reason verifycache.Reason) []byte {
	switch reason {
	case verifycache.Accepted:
		return saslauthd.AppendOK(reply)
	case verifycache.Busy, verifycache.Unavailable, verifycache.RateLimited:
		return saslauthd.AppendTryLater(reply)
	}
	return saslauthd.AppendNo(reply, string(reason))
}
