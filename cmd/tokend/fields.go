package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// ownerFlags are for the fields that owners and tokens both have, less the expiry.
func ownerFlags() []cli.Flag {
	return []cli.Flag{
		textFlag("comment", "a `TEXT` for people"),
		textFlag("meta", "a `JSON` object for programs, at most 32 deep"),
		textFlag("rate", "a `RATE` limit: 100/m (or /s, /h, /d), or none"),
		textFlag("quota", "a `QUOTA`: 1000/month (or /h, /d, /total), or none"),
		&cli.StringSliceFlag{Name: "cidr", Usage: "accept it only from this address `RANGE` (a list)"},
	}
}

// fieldFlags are the flags that create and set share.
func fieldFlags() []cli.Flag {
	return slices.Concat([]cli.Flag{
		scopeFlag("a `SCOPE` that the token holds"),
		textFlag("owner", "its owner's `ID`"),
	}, ownerFlags(), []cli.Flag{
		textFlag("issue-prefix", "make it an issuer of the ids with this `PREFIX`"),
		&cli.StringSliceFlag{Name: "issue-scope", Usage: "a `SCOPE` that the issuer may give (a list)"},
		numberFlag("issue-max", shadow.DefaultIssuerMax, "the issuer may have at most `N` tokens and owners"),
	})
}

// fieldsOf reads those flags of a token's fields that the verb has and that are given.
func fieldsOf(c *cli.Context) (f manage.Fields, err error) {
	now := time.Now()
	if isSetVerb(c) { // a second run must change nothing
		now = time.Time{}
	}
	for _, field := range manage.TextFields {
		flag := field.Name
		if field.Kind == manage.List {
			flag = strings.TrimSuffix(flag, "s")
		}
		if c.IsSet(flag) {
			if err := parseFlag(c, &f, field, flag, now); err != nil {
				return f, err
			}
		}
	}
	if c.IsSet("issue-scope") {
		var issued manage.Fields
		scopes := manage.Field{Name: "scopes", Kind: manage.List}
		if err := parseFlag(c, &issued, scopes, "issue-scope", now); err != nil {
			return f, err
		}
		f.IssueScopes = issued.Scopes
	}
	f.NoIssue = c.Bool("no-issue")
	if c.IsSet("issue-prefix") {
		f.IssuePrefix = new(c.String("issue-prefix"))
	}
	if c.IsSet("issue-max") {
		if f.IssueMax = new(c.Int("issue-max")); *f.IssueMax < 1 {
			return f, misused(c.Command, errors.New("--issue-max must be at least 1"))
		}
	}
	return f, nil
}

func isSetVerb(c *cli.Context) bool { return strings.HasSuffix(c.Command.Name, "set") }

// parseFlag sets one field of f. An empty value is most likely an empty shell
// variable. So only set takes it to clear a list or an owner, and no verb to lift a limit.
func parseFlag(c *cli.Context, f *manage.Fields, field manage.Field, flag string, now time.Time) error {
	texts := []string{c.String(flag)}
	if field.Kind == manage.List {
		if texts = c.StringSlice(flag); isSetVerb(c) && slices.Equal(texts, []string{""}) {
			texts = nil
		}
	}
	switch empty := strings.TrimSpace(strings.Join(texts, "")) == ""; {
	case empty && (flag == "rate" || flag == "quota"):
		return misused(c.Command, fmt.Errorf("--%s is empty; for no limit, say none", flag))
	case empty && flag == "owner" && !isSetVerb(c):
		return misused(c.Command, errors.New("--owner is empty"))
	}
	err := f.Parse(field.Name, now, texts...)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("--%s %s: %w", flag, secret.QuoteUnknown(strings.Join(texts, ",")), err)
	if field.Name == "scopes" || field.Name == "meta" {
		return refusal{err}
	}
	return misused(c.Command, err)
}

// scopesOf returns the scopes of a verb that changes no token's own.
func scopesOf(c *cli.Context) ([]string, error) {
	for _, scope := range c.StringSlice("scope") {
		if err := shadow.CheckScope(scope); err != nil {
			return nil, fmt.Errorf("--scope %s: %w", secret.QuoteUnknown(scope), err)
		}
	}
	return c.StringSlice("scope"), nil
}

func expiresFlag() cli.Flag {
	return textFlag("expires", "`WHEN` the token ends: 90d, 12h, a date, an RFC 3339 time or never")
}

// A tokenReport is what show prints.
type tokenReport admin.Token

func (r tokenReport) rows() [][]string {
	rows := [][]string{{"id", r.ID}, {"state", r.State}}
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{name, value})
		}
	}
	add("fault", r.Fault)
	add("scopes", cmp.Or(strings.Join(r.Scopes, " "), "-"))
	add("owner", r.Owner)
	add("scheme", r.Scheme)
	add("key", r.Key)
	add("comment", r.Comment)
	add("created", timeOr(r.Created, ""))
	add("expires", timeOr(r.Expires, "never"))
	add("rate", r.Rate)
	add("quota", quotaText(r.Quota, r.QuotaSpent, r.QuotaResets))
	add("cidrs", strings.Join(r.CIDRs, " "))
	if i := r.Issues; i != nil {
		add("issues", fmt.Sprintf("prefix %s, max %d, scopes: %s", secret.Quote(i.Prefix), i.Max,
			cmp.Or(strings.Join(i.Scopes, " "), "-")))
	}
	add("uses", r.usesOr(""))
	add("last used", r.lastUse(r.LastUsed))
	add("last address", r.LastAddress)
	if r.TrackedSince != nil {
		add("tracked", "from "+timeOr(r.TrackedSince, "")+" to "+timeOr(r.TrackedUntil, "unknown"))
	}
	for _, p := range r.Previous {
		add("previous", fmt.Sprintf("%s, valid until %s, last used: %s",
			strings.TrimSpace(p.Scheme+" "+p.Key), timeOr(p.Until, "unknown"), r.lastUse(p.LastUsed)))
	}
	add("meta", string(r.Meta))
	return rows
}

// An ownerReport is what show prints of an owner.
type ownerReport admin.Owner

func (r ownerReport) rows() [][]string {
	rows := [][]string{
		{"owner", r.ID}, {"state", r.State}, {"fault", r.Fault}, {"comment", r.Comment},
		{"created", timeOr(r.Created, "")}, {"expires", timeOr(r.Expires, "never")}, {"rate", r.Rate},
		{"quota", quotaText(r.Quota, r.QuotaSpent, r.QuotaResets)},
		{"cidrs", strings.Join(r.CIDRs, " ")}, {"meta", string(r.Meta)},
	}
	return slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" })
}

func quotaText(quota string, spent *int64, resets *time.Time) string {
	if spent != nil {
		quota += fmt.Sprintf(", %d spent", *spent)
	}
	if resets != nil {
		quota += ", resets " + formatTime(*resets)
	}
	return quota
}

func (r tokenReport) usesOr(unknown string) string {
	if r.Uses == nil {
		return unknown
	}
	return fmt.Sprint(*r.Uses)
}

// lastUse never says "never": a token may have been used before tracking began.
func (r tokenReport) lastUse(last *time.Time) string {
	if r.TrackedSince == nil {
		return timeOr(last, "unknown")
	}
	return timeOr(last, "not seen")
}

func timeOr(t *time.Time, absent string) string {
	if t == nil {
		return absent
	}
	return formatTime(*t)
}
