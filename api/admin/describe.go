package admin

import (
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/internal/lastuse"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
)

// A Token describes an entry as `tokend show --json` and the management API do.
type Token = wire.Token

// DescribeToken describes e at now. history may be nil. The description holds no
// hash, and no token that someone has put into the entry's text by mistake:
// such a text is cut short, and such a meta is left out.
func DescribeToken(e *shadow.Entry, history *api.LastUse, now time.Time) Token {
	t := e.Token()
	d := Token{
		ID: redact(t.ID), State: "active", Disabled: t.Disabled, Scopes: redactEach(t.Scopes),
		Scheme: t.Current.Hash.Scheme(), Key: t.Current.Key, Comment: redact(t.Comment),
		Created: optional(t.Created), Expires: optional(t.Expires),
		CIDRs: []string{}, Previous: []wire.PreviousSecret{},
	}
	if !shadow.ContainsToken(string(t.Meta)) {
		d.Meta = t.Meta
	}
	switch fault := e.Fault(now); {
	case fault != nil:
		d.State, d.Fault, d.Meta = "locked", fault.Error(), nil
	case e.Disabled():
		d.State = "disabled"
	case e.Expired(now):
		d.State = "expired"
	}

	if !t.Rate.IsZero() {
		d.Rate = t.Rate.String()
	}
	for _, cidr := range t.CIDRs {
		d.CIDRs = append(d.CIDRs, cidr.String())
	}
	if issuer, ok := e.Issuer(); ok {
		d.Issues = &wire.Issuer{Prefix: redact(issuer.Prefix), Scopes: redactEach(issuer.Scopes), Max: issuer.Max}
	}

	var use lastuse.Use
	if history != nil && d.Issues == nil { // the daemon never sees the use of an issuer
		use = history.Tokens[t.ID]
	}
	d.LastUsed, d.TrackedSince = optional(use.Last), optional(use.Since)
	if d.TrackedSince != nil {
		d.TrackedUntil, d.Uses = optional(history.Saved), &use.Uses
	}
	for _, c := range t.Previous {
		if c.Live(now) {
			d.Previous = append(d.Previous, wire.PreviousSecret{
				Scheme: c.Hash.Scheme(), Key: c.Key, Until: optional(c.Until), LastUsed: optional(use.Secret(c.Key)),
			})
		}
	}
	return d
}

// redact leaves alone a text that only resembles a token, since programs read it.
func redact(text string) string {
	if shadow.ContainsToken(text) {
		return shadow.Redact(text)
	}
	return text
}

func redactEach(texts []string) []string {
	redacted := make([]string, len(texts))
	for i, text := range texts {
		redacted[i] = redact(text)
	}
	return redacted
}

func optional(t time.Time) *time.Time {
	if t.IsZero() {
		return nil
	}
	return &t
}
