package client

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tokend/tokend/api/internal/wire"
)

// An Identity is an accepted token.
type Identity struct {
	ID      string
	Scopes  []string  // all that the token holds, not only those required
	Expires time.Time // zero if it never expires
}

// A RefusedError says that a credential was judged and refused. Asking again
// will not help.
type RefusedError struct {
	// Reason is "invalid" for an unknown id or a wrong secret. With the right
	// secret it is "expired", "disabled", or "scope" for a lacking scope.
	Reason string
}

func (e *RefusedError) Error() string { return "token refused: " + e.Reason }

// The daemon's two ways to say that it could not check a credential.
var (
	ErrBusy        = errors.New("the daemon is busy; try again shortly")
	ErrUnavailable = errors.New("the daemon cannot use its token file")
)

// No token has a longer id or secret.
const (
	maxID     = 255
	maxSecret = 1024
)

// Verify asks whether secret belongs to the token id, and whether that token
// holds every one of scopes. The id may be empty for a generated token.
//
// A secret is bytes, and need not be UTF-8.
func (c *Client) Verify(ctx context.Context, id, secret string, scopes ...string) (Identity, error) {
	// No token matches these, and in transit they would turn into another
	// credential, or into a fault of the request.
	if len(id) > maxID || !utf8.ValidString(id) || strings.Contains(id, ":") || secret == "" || len(secret) > maxSecret {
		return Identity{}, &RefusedError{Reason: "invalid"}
	}
	ask := c.askJSON
	if !utf8.ValidString(secret) {
		ask = c.askBasic // JSON would put U+FFFD for every stray byte
	}
	r, verdict, err := ask(ctx, wire.VerifyRequest{ID: id, Secret: secret, Scopes: scopes})
	switch {
	case err != nil:
		return Identity{}, err
	case r.status == http.StatusOK && verdict.Valid && verdict.ID != "":
		return Identity{ID: verdict.ID, Scopes: verdict.Scopes, Expires: verdict.Expires}, nil
	case (r.status == http.StatusUnauthorized || r.status == http.StatusForbidden) && verdict.Reason != "":
		return Identity{}, &RefusedError{Reason: verdict.Reason}
	case r.status == http.StatusTooManyRequests:
		return Identity{}, ErrBusy
	case r.status == http.StatusServiceUnavailable && verdict.Reason == "unavailable":
		return Identity{}, ErrUnavailable
	}
	return Identity{}, c.unexpected(r)
}

// askJSON uses /v1/verify. The verdict is zero if the reply holds none.
func (c *Client) askJSON(ctx context.Context, req wire.VerifyRequest) (reply, wire.Verdict, error) {
	body, err := json.Marshal(req)
	if err != nil {
		return reply{}, wire.Verdict{}, err
	}
	r, err := c.exchange(ctx, http.MethodPost, "/v1/verify", http.Header{"Content-Type": {"application/json"}}, body)
	var verdict wire.Verdict
	if err != nil || json.Unmarshal(r.body, &verdict) != nil {
		return r, wire.Verdict{}, err
	}
	return r, verdict, nil
}

// askBasic uses /v1/auth, whose verdicts are a status and headers with no body.
func (c *Client) askBasic(ctx context.Context, req wire.VerifyRequest) (reply, wire.Verdict, error) {
	for _, scope := range req.Scopes {
		if strings.Contains(scope, ",") { // the route would read two scopes
			return reply{}, wire.Verdict{}, fmt.Errorf("scope %q holds a comma", scope)
		}
	}
	header := http.Header{"Authorization": {"Basic " + base64.StdEncoding.EncodeToString([]byte(req.ID+":"+req.Secret))}}
	r, err := c.exchange(ctx, http.MethodGet, "/v1/auth?"+url.Values{"scope": req.Scopes}.Encode(), header, nil)
	if err != nil || len(r.body) > 0 {
		return r, wire.Verdict{}, err
	}
	return r, headerVerdict(r.header), nil
}

// headerVerdict returns the zero verdict unless h holds a whole one.
func headerVerdict(h http.Header) wire.Verdict {
	held := h.Get("X-Token-Scopes")
	if held == "" {
		return wire.Verdict{Reason: h.Get("X-Token-Reason")}
	}
	verdict := wire.Verdict{Valid: true, ID: h.Get("X-Token-Id"), Scopes: []string{}}
	if held != "-" {
		verdict.Scopes = strings.Fields(held)
	}
	// An expiry that cannot be read must not pass for none.
	if text := h.Get("X-Token-Expires"); text != "" && verdict.Expires.UnmarshalText([]byte(text)) != nil {
		return wire.Verdict{}
	}
	return verdict
}
