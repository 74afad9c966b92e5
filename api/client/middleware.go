package client

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/tokend/tokend/api/internal/wire"
)

// Require returns middleware that runs a handler only for a request whose token
// holds every one of scopes. It forwards the Authorization and X-Api-Key headers
// as they are, so it takes every form of credential that the daemon does.
//
// The handler finds the token with [FromContext]. Its copy of the request has no
// credential, and no X-Token-Id, X-Token-Scopes or X-Token-Expires that the sender
// made up. Middleware from one Client can be nested, and then asks the daemon once.
//
// Other requests get 401 with a Bearer challenge, 403 for a lacking scope or a
// wrong address, 429 with Retry-After, or 503 if the token could not be checked.
// The cause of a 503 goes to the default [slog] logger. Replies for a token with
// a rate carry X-RateLimit-Limit and X-RateLimit-Remaining.
func (c *Client) Require(scopes ...string) func(http.Handler) http.Handler {
	return c.RequireWith(RequireOptions{Scopes: scopes})
}

// RequireOptions configure [Client.RequireWith]. Header and Address need a daemon
// that knows of them; with an older one, requests get 503.
type RequireOptions struct {
	// Scopes must all be held by the token.
	Scopes []string
	// Basic makes a 401 ask for Basic, which git and browsers wait for before they
	// send a password.
	Basic bool
	// Header names the only header that is read. The handler then gets all others,
	// so a service can keep Authorization for its own login. Middleware that is
	// nested in this one inherits it.
	Header string
	// Address returns the client's address, or the zero Addr if it is unknown.
	// Without it, a token that has address ranges is refused. Use [RemoteAddress]
	// unless a proxy is in front.
	Address func(*http.Request) netip.Addr
}

// RemoteAddress returns the address at the other end of a request's connection.
func RemoteAddress(r *http.Request) netip.Addr {
	address, _ := netip.ParseAddrPort(r.RemoteAddr) // a unix socket has none
	return address.Addr()
}

// RequireWith is [Client.Require] with options.
func (c *Client) RequireWith(options RequireOptions) func(http.Handler) http.Handler {
	g := &guard{client: c, RequireOptions: options, credentialHeaders: []string{"Authorization", "X-Api-Key"}}
	g.Scopes = slices.Clone(g.Scopes)
	if g.Header != "" {
		g.credentialHeaders = []string{http.CanonicalHeaderKey(g.Header)}
	}
	// Any separator counts, because CGI and PHP read X_Token_Id and X.Token.Id as X-Token-Id.
	names := strings.Join(g.credentialHeaders, "|") + "|X-Token-Id|X-Token-Scopes|X-Token-Expires"
	g.withheld = regexp.MustCompile("(?i)^(" + separators.ReplaceAllString(names, ".") + ")$")
	return g.wrap
}

var separators = regexp.MustCompile(`[^A-Za-z0-9|]`)

// FromContext returns the token that the middleware accepted for this request.
func FromContext(ctx context.Context) (Identity, bool) {
	a, ok := ctx.Value(acceptanceKey{}).(acceptance)
	return a.identity, ok
}

type acceptanceKey struct{}

// An acceptance names its guard, so that one daemon's verdict is never taken for another's.
type acceptance struct {
	by       *guard
	identity Identity
}

type guard struct {
	RequireOptions
	client            *Client
	credentialHeaders []string
	withheld          *regexp.Regexp // the headers that the handler does not get
}

func (g *guard) wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g, outer := g.nestedIn(r)
		identity, daemonHeader, err := g.identify(r, outer)
		for _, name := range []string{wire.LimitHeader, wire.RemainingHeader} {
			if value := daemonHeader.Get(name); value != "" {
				w.Header().Set(name, value)
			}
		}
		if err != nil {
			g.deny(w, r, err)
			return
		}
		r = r.Clone(context.WithValue(r.Context(), acceptanceKey{}, acceptance{g, identity}))
		for name := range r.Header {
			if g.withheld.MatchString(name) {
				delete(r.Header, name)
			}
		}
		next.ServeHTTP(w, r)
	})
}

// nestedIn returns the token that an outer guard of the same client has accepted,
// or nil, and g as it applies there: without a Header, it takes the outer one's.
func (g *guard) nestedIn(r *http.Request) (*guard, *Identity) {
	outer, found := r.Context().Value(acceptanceKey{}).(acceptance)
	if !found || outer.by.client != g.client {
		return g, nil
	}
	inner := *g
	if g.Header == "" {
		inner.Header, inner.credentialHeaders, inner.withheld = outer.by.Header, outer.by.credentialHeaders, outer.by.withheld
	}
	return &inner, &outer.identity
}

// identify also returns the headers of the daemon's reply, if it asked the daemon.
func (g *guard) identify(r *http.Request, outer *Identity) (Identity, http.Header, error) {
	header := make(http.Header)
	for _, name := range g.credentialHeaders {
		switch values := r.Header.Values(name); {
		case len(values) == 1 && sendable(values[0]):
			header.Set(name, values[0])
		case len(values) > 0:
			return Identity{}, nil, &RefusedError{Reason: "invalid"}
		}
	}
	if len(header) == 0 {
		identity, err := g.checkOuter(outer)
		return identity, nil, err
	}
	query := make(url.Values)
	if g.Header != "" {
		query.Set("header", g.Header)
	}
	if g.Address != nil {
		query.Set("address", "") // unknown
		if address := g.Address(r); address.IsValid() {
			query.Set("address", address.String())
		}
	}
	return g.client.askAuth(r.Context(), g.Scopes, query, header)
}

// sendable reports whether a header's value could hold a credential. Sending any
// other would fail, and a client could then fill the log with 503s.
func sendable(value string) bool {
	const longest = 8 << 10 // the longest id and secret fit, even percent-encoded
	return len(value) <= longest && !strings.ContainsFunc(value, func(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f })
}

// checkOuter serves a request without a credential. An outer guard may have
// verified and removed it.
func (g *guard) checkOuter(outer *Identity) (Identity, error) {
	if outer == nil {
		return Identity{}, &RefusedError{Reason: "invalid"}
	}
	missing := make(map[string]bool, len(g.Scopes))
	for _, scope := range g.Scopes {
		missing[scope] = true
	}
	for _, scope := range outer.Scopes {
		delete(missing, scope)
	}
	if len(missing) > 0 {
		return Identity{}, &RefusedError{Reason: "scope"}
	}
	return *outer, nil
}

func (g *guard) deny(w http.ResponseWriter, r *http.Request, err error) {
	status := http.StatusServiceUnavailable
	refusal, refused := errors.AsType[*RefusedError](err)
	switch {
	case refused && refusal.Reason == "scope":
		status = http.StatusForbidden
		w.Header().Set("WWW-Authenticate", wire.ScopeChallenge(g.Scopes))
	case refused && refusal.Reason == "address":
		status = http.StatusForbidden
	case refused && g.Basic:
		status = http.StatusUnauthorized
		w.Header().Set("WWW-Authenticate", wire.BasicChallenge)
	case refused:
		status = http.StatusUnauthorized
		w.Header().Set("WWW-Authenticate", wire.BearerChallenge)
	case errors.Is(err, ErrBusy):
		status = http.StatusTooManyRequests
		w.Header().Set("Retry-After", "1")
		if limited, ok := errors.AsType[*RateError](err); ok {
			w.Header().Set("Retry-After", wire.RetryAfter(limited.RetryAfter))
		}
	case !errors.Is(err, context.Canceled): // a client that hung up is not an outage
		slog.ErrorContext(r.Context(), "tokend could not check a token", "error", err)
	}
	http.Error(w, http.StatusText(status), status)
}
