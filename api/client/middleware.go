package client

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"regexp"
	"slices"

	"github.com/tokend/tokend/api/internal/wire"
)

// Require returns middleware that runs a handler only for a request whose token
// holds every one of scopes. It reads the credential as the daemon does, from
// exactly one Authorization or X-Api-Key header.
//
// The handler finds the token with [FromContext]. Its copy of the request has no
// credential, and no X-Token-Id, X-Token-Scopes or X-Token-Expires that the sender
// made up. Middleware from one Client can be nested, and then asks the daemon once.
//
// Other requests get 401 with a Bearer challenge, 403 for a lacking scope, 429
// while the daemon is busy, or 503 if the token could not be checked. The cause
// of a 503 goes to the default [slog] logger.
func (c *Client) Require(scopes ...string) func(http.Handler) http.Handler {
	return c.guard(`Bearer realm="tokend"`, slices.Clone(scopes))
}

// RequireBasic is [Client.Require] with a Basic challenge, which git and browsers
// wait for before they send a password.
func (c *Client) RequireBasic(scopes ...string) func(http.Handler) http.Handler {
	return c.guard(`Basic realm="tokend"`, slices.Clone(scopes))
}

// FromContext returns the token that the middleware accepted for this request.
func FromContext(ctx context.Context) (Identity, bool) {
	a, ok := ctx.Value(admissionKey{}).(admission)
	return a.identity, ok
}

// withheld matches the headers that a handler does not get. Any separator counts,
// because CGI and PHP read X_Token_Id and X.Token.Id as X-Token-Id.
var withheld = regexp.MustCompile(`(?i)^(authorization|x.api.key|x.token.(id|scopes|expires))$`)

type admissionKey struct{}

// An admission names its client, so that one daemon's word is never taken for another's.
type admission struct {
	by       *Client
	identity Identity
}

func (c *Client) guard(challenge string, scopes []string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			identity, err := c.identify(r, scopes)
			if err != nil {
				deny(w, r, challenge, err)
				return
			}
			r = r.Clone(context.WithValue(r.Context(), admissionKey{}, admission{c, identity}))
			for name := range r.Header {
				if withheld.MatchString(name) {
					delete(r.Header, name)
				}
			}
			next.ServeHTTP(w, r)
		})
	}
}

func (c *Client) identify(r *http.Request, scopes []string) (Identity, error) {
	var (
		id, secret []byte
		ok         bool
	)
	authorizations, keys := r.Header.Values("Authorization"), r.Header.Values("X-Api-Key")
	switch {
	case len(authorizations) == 1 && len(keys) == 0:
		id, secret, ok = wire.ParseAuthorization([]byte(authorizations[0]))
	case len(authorizations) == 0 && len(keys) == 1:
		id, secret, ok = wire.ParseAPIKey([]byte(keys[0]))
	case len(authorizations) == 0 && len(keys) == 0:
		if outer, _ := r.Context().Value(admissionKey{}).(admission); outer.by == c {
			return outer.require(scopes)
		}
	}
	if !ok {
		return Identity{}, &RefusedError{Reason: "invalid"}
	}
	return c.Verify(r.Context(), string(id), string(secret), scopes...)
}

// require judges a request whose credential an outer guard has verified and removed.
func (a admission) require(scopes []string) (Identity, error) {
	for _, scope := range scopes {
		if !slices.Contains(a.identity.Scopes, scope) {
			return Identity{}, &RefusedError{Reason: "scope"}
		}
	}
	return a.identity, nil
}

func deny(w http.ResponseWriter, r *http.Request, challenge string, err error) {
	status := http.StatusServiceUnavailable
	refusal, refused := errors.AsType[*RefusedError](err)
	switch {
	case refused && refusal.Reason == "scope":
		status = http.StatusForbidden
	case refused:
		status = http.StatusUnauthorized
		w.Header().Set("WWW-Authenticate", challenge)
	case errors.Is(err, ErrBusy):
		status = http.StatusTooManyRequests
		w.Header().Set("Retry-After", "1")
	case !errors.Is(err, context.Canceled): // a sender that left is no outage
		slog.ErrorContext(r.Context(), "tokend could not check a token", "error", err)
	}
	http.Error(w, http.StatusText(status), status)
}
