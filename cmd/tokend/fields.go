package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// fieldFlags are the flags that create and set share.
func fieldFlags() []cli.Flag {
	return []cli.Flag{
		scopeFlag("a `SCOPE` that the token holds"),
		&cli.StringFlag{Name: "comment", Usage: "a `TEXT` for people, such as who holds the token"},
		&cli.StringFlag{Name: "meta", Usage: "a `JSON` object that is kept with the token"},
		&cli.StringFlag{Name: "rate", Usage: "the most accepted requests, as a `RATE` such as 100/m (per s, m, h or d), or none"},
		&cli.StringSliceFlag{Name: "cidr", Usage: "an address or `RANGE` from which alone it works; repeat it, or use commas"},
		&cli.StringFlag{Name: "issue-prefix", Usage: "make it an issuer, which manages the ids with this `PREFIX` through tokend admin"},
		&cli.StringSliceFlag{Name: "issue-scope", Usage: "a `SCOPE` that the issuer may give; repeat it, or use commas"},
		&cli.IntFlag{Name: "issue-max", Usage: "the issuer may have at most `N` tokens", Value: shadow.DefaultIssuerMax, Base: 10},
	}
}

// fieldsOf reads those of fieldFlags and --expires that are given.
func fieldsOf(c *cli.Context) (f manage.Fields, err error) {
	f.NoIssue = c.Bool("no-issue")
	if f.Expires, err = expiresOf(c); err != nil {
		return f, err
	}
	if f.Scopes, err = listOf(c, "scope", scopeOf); err != nil {
		return f, refusal{err}
	}
	if f.IssueScopes, err = listOf(c, "issue-scope", scopeOf); err != nil {
		return f, refusal{err}
	}
	if f.CIDRs, err = listOf(c, "cidr", shadow.ParseCIDR); err != nil {
		return f, misused(c.Command, err)
	}
	if c.IsSet("rate") {
		if f.Rate = new(shadow.Rate); !strings.EqualFold(c.String("rate"), "none") {
			if *f.Rate, err = shadow.ParseRate(c.String("rate")); err != nil {
				return f, misused(c.Command, fmt.Errorf("--rate %s: %w", quoteArgument(c.String("rate")), err))
			}
		}
	}
	if c.IsSet("comment") {
		if f.Comment = new(c.String("comment")); !utf8.ValidString(*f.Comment) {
			return f, misused(c.Command, errors.New("--comment must be UTF-8"))
		}
	}
	if c.IsSet("meta") {
		f.Meta = new([]byte(c.String("meta")))
	}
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

// listOf returns nil where the flag is not given. In set, an empty value clears
// the list. Elsewhere it is refused, as most likely an empty shell variable.
func listOf[T any](c *cli.Context, flag string, parse func(string) (T, error)) (*[]T, error) {
	if !c.IsSet(flag) {
		return nil, nil
	}
	var list []T
	if c.Command.Name == "set" && slices.Equal(c.StringSlice(flag), []string{""}) {
		return &list, nil
	}
	for _, text := range c.StringSlice(flag) {
		value, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("--%s %s: %w", flag, quoteArgument(text), err)
		}
		list = append(list, value)
	}
	return &list, nil
}

func scopeOf(text string) (string, error) { return text, shadow.CheckScope(text) }

// scopesOf returns the scopes of a verb that changes no token's own.
func scopesOf(c *cli.Context) ([]string, error) {
	scopes, err := listOf(c, "scope", scopeOf)
	if scopes == nil {
		return nil, err
	}
	return *scopes, nil
}

func expiresFlag() cli.Flag {
	return &cli.StringFlag{Name: "expires", Usage: "`WHEN` the token ends: 90d, 12h, a date, an RFC 3339 time or never"}
}

// expiresOf returns nil where the flag is not given, and the zero time for never.
func expiresOf(c *cli.Context) (*time.Time, error) {
	if !c.IsSet("expires") {
		return nil, nil
	}
	expires, err := manage.ParseExpiry(c.String("expires"), time.Now())
	if err != nil {
		return nil, misused(c.Command, fmt.Errorf("--expires %s: %w", quoteArgument(c.String("expires")), err))
	}
	return &expires, nil
}
