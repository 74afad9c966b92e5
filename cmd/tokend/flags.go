package main

import (
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow/manage"
)

// The flags that several verbs share, each with the function that reads it.

func switchFlag(name, usage string) *cli.BoolFlag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}

func jsonFlag() cli.Flag { return switchFlag("json", "print the result as JSON") }

func scopeFlag(usage string) cli.Flag {
	return &cli.StringSliceFlag{Name: "scope", Usage: usage + "; repeat it, or use commas"}
}

func graceFlag() cli.Flag {
	return &cli.StringFlag{Name: "grace", Usage: "keep the old secret valid for this `DURATION`, such as 1h or 7d"}
}

// durationOf returns zero where the flag is not given.
func durationOf(c *cli.Context, flag string) (time.Duration, error) {
	if !c.IsSet(flag) {
		return 0, nil
	}
	span, err := manage.ParseDuration(c.String(flag))
	if err != nil {
		return 0, misused(c.Command, fmt.Errorf("--%s %s: %w", flag, quoteArgument(c.String(flag)), err))
	}
	return span, nil
}

func proxmoxFlag() *cli.BoolFlag {
	return switchFlag("proxmox-secrets-only", "accept Proxmox Backup Server's token.shadow, which does not say who is disabled or expired")
}
