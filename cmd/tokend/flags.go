package main

import (
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

// The flags that several verbs share, each beside the function that reads it.

func switchFlag(name, usage string) *cli.BoolFlag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}

func jsonFlag() cli.Flag { return switchFlag("json", "print the result as JSON") }

func scopeFlag(usage string) cli.Flag {
	return &cli.StringSliceFlag{Name: "scope", Usage: usage + "; repeat it, or use commas"}
}

// scopesOf returns the scopes sorted, each once.
func scopesOf(c *cli.Context) ([]string, error) {
	scopes := slices.Compact(slices.Sorted(slices.Values(c.StringSlice("scope"))))
	for _, scope := range scopes {
		if err := shadow.CheckScope(scope); err != nil {
			return nil, fmt.Errorf("--scope %s: %w", shadow.Quote(scope), err)
		}
	}
	return scopes, nil
}

func commentFlag() cli.Flag {
	return &cli.StringFlag{Name: "comment", Usage: "a `TEXT` for people, such as who holds the token"}
}

func commentOf(c *cli.Context) (string, error) {
	if !utf8.ValidString(c.String("comment")) {
		return "", misused(c.Command, errors.New("--comment must be UTF-8"))
	}
	return c.String("comment"), nil
}

func expiresFlag() cli.Flag {
	return &cli.StringFlag{Name: "expires", Usage: "`WHEN` the token ends: 90d, 12h, a date, an RFC 3339 time or never"}
}

// expiresOf returns the zero time for never, and where the flag is not given.
func expiresOf(c *cli.Context, now time.Time) (time.Time, error) {
	if !c.IsSet("expires") {
		return time.Time{}, nil
	}
	expires, err := parseExpiry(c.String("expires"), now)
	if err != nil {
		return time.Time{}, misused(c.Command, fmt.Errorf("--expires %s: %w", shadow.Quote(c.String("expires")), err))
	}
	return expires, nil
}

func graceFlag() cli.Flag {
	return &cli.StringFlag{Name: "grace", Usage: "keep the old secret valid for this `DURATION`, such as 1h or 7d"}
}

// durationOf returns zero where the flag is not given.
func durationOf(c *cli.Context, flag string) (time.Duration, error) {
	if !c.IsSet(flag) {
		return 0, nil
	}
	span, err := parseDuration(c.String(flag))
	if err != nil {
		return 0, misused(c.Command, fmt.Errorf("--%s %s: %w", flag, shadow.Quote(c.String(flag)), err))
	}
	return span, nil
}

func proxmoxFlag() *cli.BoolFlag {
	return switchFlag("proxmox-secrets-only", "accept Proxmox Backup Server's token.shadow, which does not say who is disabled or expired")
}
