package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/tokend/tokend/api/internal/wire"
)

// adminTimeout bounds a call whose context has no deadline. It leaves room for
// a fleet to wait out the lease of a host that is down.
const adminTimeout = 2 * time.Minute

// An Admin calls the management API as one issuer. It is safe for concurrent
// use. A call whose context has no deadline gives up after two minutes.
//
// An [*AdminError] with a status under 500 means that nothing was changed, and
// an [*UnconfirmedError] that the edit is stored. After any other error the edit
// may or may not have been made. An Admin never sends an edit a second time.
type Admin struct {
	client *Client
	token  string
}

// NewAdmin returns an Admin that presents the issuer's token over c, which is a
// client of `tokend admin` and not of the verifying daemon. Its socket is
// /run/tokend/admin.sock unless it was told otherwise. White space around the
// token, such as the newline that ends a file, is ignored.
func NewAdmin(c *Client, token string) *Admin {
	return &Admin{client: c, token: strings.TrimSpace(token)}
}

// A Token describes a token as `tokend show --json` does, without its secret.
type Token = wire.Token

// An IssuedToken is a token with the secret that it was just given.
type IssuedToken struct {
	Token
	// Secret is the text for the token's holder. It cannot be read again. It is set
	// whenever the server has stored it: also with an [*UnconfirmedError], and with
	// the 503 of an edit that a crash could undo.
	Secret string
	// Unconfirmed names the hosts of a fleet that may not accept it yet.
	Unconfirmed []string
}

// An AdminError is the management API's refusal of a request.
type AdminError struct {
	// Status is 400 for a bad field, 401 for a refused token, 403 for what the
	// issuer may not do, 404 for an id out of its reach, 409 for an id that is
	// taken, 429 when it must wait, and 503 when the store cannot be used.
	Status     int
	Message    string
	RetryAfter time.Duration // zero unless the server gave one
}

func (e *AdminError) Error() string {
	return fmt.Sprintf("the management API answered %d: %s", e.Status, e.Message)
}

// An UnconfirmedError says that an edit is stored in a fleet, but that some
// hosts have not confirmed it, and may still accept what it revoked.
type UnconfirmedError struct{ Hosts []string }

func (e *UnconfirmedError) Error() string {
	return "the edit is stored, but not confirmed by " + strings.Join(e.Hosts, ", ")
}

// Create adds a token. An empty id stands for the issuer's prefix and the new
// token's KEY. Hosts that have not confirmed it are no error, since it revokes nothing.
func (a *Admin) Create(ctx context.Context, id string, fields TokenFields) (IssuedToken, error) {
	body, err := fields.encode(id)
	if err != nil {
		return IssuedToken{}, err
	}
	return a.issue(ctx, "/v1/tokens", body, http.StatusCreated)
}

// Rotate gives a token a new secret. The old one stays valid for grace. Look at
// the result's Secret even after an error: if it is set, it is the only copy.
func (a *Admin) Rotate(ctx context.Context, id string, grace time.Duration) (IssuedToken, error) {
	issued, err := a.issue(ctx, wire.TokenPath(id)+"/rotate", fmt.Appendf(nil, `{"grace":%q}`, grace), http.StatusOK)
	return issued, cmp.Or(err, unconfirmed(issued.Unconfirmed))
}

func (a *Admin) issue(ctx context.Context, path string, body []byte, status int) (IssuedToken, error) {
	var edited wire.EditedToken
	err := a.call(ctx, http.MethodPost, path, body, status, &edited)
	if edited.Secret == "" {
		return IssuedToken{}, cmp.Or(err, a.client.unexpected(reply{status: status}))
	}
	return IssuedToken{edited.Token, edited.Secret, edited.Unconfirmed}, err
}

// Update sets the fields that are not nil. With an [*UnconfirmedError] the result is valid too.
func (a *Admin) Update(ctx context.Context, id string, fields TokenFields) (Token, error) {
	body, err := fields.encode("")
	if err != nil {
		return Token{}, err
	}
	var edited wire.EditedToken
	if err := a.call(ctx, http.MethodPatch, wire.TokenPath(id), body, http.StatusOK, &edited); err != nil {
		return Token{}, err
	}
	if edited.ID == "" {
		return Token{}, a.client.unexpected(reply{status: http.StatusOK})
	}
	return edited.Token, unconfirmed(edited.Unconfirmed)
}

// Delete removes a token. Once it has returned nil, no host accepts that token.
func (a *Admin) Delete(ctx context.Context, id string) error {
	var pending wire.Unconfirmed
	if err := a.call(ctx, http.MethodDelete, wire.TokenPath(id), nil, http.StatusNoContent, &pending); err != nil {
		return err
	}
	return unconfirmed(pending.Hosts)
}

// Get describes one token.
func (a *Admin) Get(ctx context.Context, id string) (Token, error) {
	var token Token
	err := a.call(ctx, http.MethodGet, wire.TokenPath(id), nil, http.StatusOK, &token)
	return token, err
}

// List yields the issuer's tokens whose ids start with prefix, in id order. It
// fetches a page at a time, and ends after the first error.
func (a *Admin) List(ctx context.Context, prefix string) iter.Seq2[Token, error] {
	return func(yield func(Token, error) bool) {
		query := url.Values{"prefix": {prefix}}
		for {
			var page wire.TokenPage
			if err := a.call(ctx, http.MethodGet, "/v1/tokens?"+query.Encode(), nil, http.StatusOK, &page); err != nil {
				yield(Token{}, err)
				return
			}
			for _, token := range page.Tokens {
				if !yield(token, nil) {
					return
				}
			}
			if page.Next == "" {
				return
			}
			query.Set("after", page.Next)
		}
	}
}

func unconfirmed(hosts []string) error {
	if len(hosts) == 0 {
		return nil
	}
	return &UnconfirmedError{Hosts: hosts}
}

// call makes one request, and decodes a reply of the wanted status, or a 202, into result.
func (a *Admin) call(ctx context.Context, method, target string, body []byte, wanted int, result any) error {
	if a.token == "" {
		return errors.New("the issuer's token is empty")
	}
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, adminTimeout)
		defer cancel()
	}
	header := http.Header{"Authorization": {"Bearer " + a.token}}
	if body != nil {
		header.Set("Content-Type", "application/json")
	}
	r, err := a.client.exchangeOnce(ctx, method, target, header, body)
	if err != nil {
		return err
	}
	var (
		problem wire.Problem
		pending wire.Unconfirmed
	)
	switch {
	case r.status == wanted && wanted == http.StatusNoContent:
		return nil
	case r.status == wanted,
		r.status == http.StatusAccepted && json.Unmarshal(r.body, &pending) == nil && len(pending.Hosts) > 0:
		if json.Unmarshal(r.body, result) == nil {
			return nil
		}
	case r.status >= http.StatusBadRequest && json.Unmarshal(r.body, &problem) == nil && problem.Error != "":
		if r.status == http.StatusNotFound && problem.Error != wire.NoSuchToken {
			break // such as the verifying daemon's 404, which must not pass for a token that is gone
		}
		_ = json.Unmarshal(r.body, result)                      // a 503 may hold a new token
		seconds, _ := strconv.Atoi(r.header.Get("Retry-After")) // zero if there is none
		return &AdminError{Status: r.status, Message: problem.Error, RetryAfter: time.Duration(seconds) * time.Second}
	}
	return a.client.unexpected(r)
}
