package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// This file has the flags that several verbs share, each with the function that reads it.

// textFlag is a flag with one value, which its usage names in backquotes. Shells complete a PATH or a DIR.
func textFlag(name, usage string) *cli.StringFlag { return textFlagOr(name, "", usage) }

func textFlagOr(name, byDefault, usage string) *cli.StringFlag {
	isPath := strings.Contains(usage, "`PATH`") || strings.Contains(usage, "`DIR`")
	return &cli.StringFlag{Name: name, Value: byDefault, Usage: usage, TakesFile: isPath}
}

func numberFlag(name string, byDefault int, usage string) *cli.IntFlag {
	return &cli.IntFlag{Name: name, Value: byDefault, Usage: usage, Base: 10}
}

// withVariables lets the environment set each flag: --tls-key by PREFIX_TLS_KEY.
func withVariables(prefix string, flags ...cli.Flag) []cli.Flag {
	for _, flag := range flags {
		name := strings.TrimPrefix(flag.Names()[0], "admin-") // the prefix says that already
		variables := []string{prefix + "_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))}
		switch flag := flag.(type) {
		case *cli.StringFlag:
			flag.EnvVars = variables
		case *cli.IntFlag:
			flag.EnvVars = variables
		case *cli.BoolFlag:
			flag.EnvVars = variables
		}
	}
	return flags
}

func switchFlag(name, usage string) *cli.BoolFlag {
	return &cli.BoolFlag{Name: name, Usage: usage, DisableDefaultText: true}
}

func jsonFlag() cli.Flag { return switchFlag("json", "print the result as JSON") }

func scopeFlag(usage string) cli.Flag {
	return &cli.StringSliceFlag{Name: "scope", Usage: usage + " (a list)"}
}

func graceFlag() cli.Flag {
	return textFlag("grace", "keep the old secret valid for this `DURATION`, such as 1h or 7d")
}

// durationOf returns zero where the flag is not given.
func durationOf(c *cli.Context, flag string) (time.Duration, error) {
	if !c.IsSet(flag) {
		return 0, nil
	}
	span, err := manage.ParseDuration(c.String(flag))
	if err != nil {
		return 0, misused(c.Command, fmt.Errorf("--%s %s: %w", flag, secret.QuoteUnknown(c.String(flag)), err))
	}
	return span, nil
}

func proxmoxFlag() *cli.BoolFlag {
	return switchFlag("proxmox", "read Proxmox Backup Server's token.shadow, and the user.cfg beside it")
}

func proxmoxSecretsFlag() *cli.BoolFlag {
	return switchFlag("proxmox-secrets-only",
		"as --proxmox without user.cfg, so disabled and expired tokens are accepted")
}

func remoteFlag() *cli.BoolFlag {
	return switchFlag("allow-remote-fs", "accept a store on NFS, FUSE or the like, whose cache delays a revocation")
}

// storeOptions reads those three flags.
func storeOptions(c *cli.Context) (shadow.Options, error) {
	options := shadow.Options{
		ProxmoxSecretsOnly: c.Bool("proxmox-secrets-only"), AllowRemoteFS: c.Bool("allow-remote-fs"),
	}
	if c.Bool("proxmox") {
		options.ApplyUserCfg = importfile.ApplyUserCfg
		if options.ProxmoxSecretsOnly {
			return options, misused(c.Command, errors.New("give --proxmox or --proxmox-secrets-only, not both"))
		}
	}
	return options, nil
}

func costFlags() []cli.Flag {
	cost := shadow.DefaultCost()
	return []cli.Flag{
		&cli.UintFlag{
			Name: "argon2-memory", Value: uint(cost.MemoryKiB), Base: 10,
			Usage: "argon2id's memory in `KIB`; by default a generated token gets 64, and one pass",
		},
		&cli.UintFlag{Name: "argon2-passes", Usage: "its `N` passes", Value: uint(cost.Passes), Base: 10},
		&cli.UintFlag{Name: "argon2-threads", Usage: "its `N` threads", Value: uint(cost.Threads), Base: 10},
	}
}

// costOf returns the zero cost, which stands for each secret's default, unless a flag is given.
func costOf(c *cli.Context) (shadow.Cost, error) {
	if !costGiven(c) {
		return shadow.Cost{}, nil
	}
	cost := shadow.Cost{
		MemoryKiB: uint32(min(c.Uint("argon2-memory"), math.MaxUint32)),
		Passes:    uint32(min(c.Uint("argon2-passes"), math.MaxUint32)),
		Threads:   uint8(min(c.Uint("argon2-threads"), math.MaxUint8)),
	}
	if err := cost.Check(); err != nil {
		return cost, misused(c.Command, fmt.Errorf("the argon2id cost: %w", err))
	}
	return cost, nil
}

func costGiven(c *cli.Context) bool {
	return slices.ContainsFunc(costFlags(), func(f cli.Flag) bool { return c.IsSet(f.Names()[0]) })
}

func hashingFlags() []cli.Flag {
	scheme := &cli.StringFlag{
		Name: "scheme", Value: string(manage.Argon2id),
		Usage: "the hash's `SCHEME`: argon2id, sha256 or foreign",
	}
	return append([]cli.Flag{scheme}, costFlags()...)
}

// hashingOf leaves out what is not given, which set then keeps as it is stored.
func hashingOf(c *cli.Context) (h manage.Hashing, err error) {
	scheme := manage.Scheme(c.String("scheme"))
	switch {
	case scheme != manage.Argon2id && scheme != manage.SHA256 && scheme != manage.Foreign:
		return h, misused(c.Command, errors.New("--scheme must be argon2id, sha256 or foreign"))
	case scheme != manage.Argon2id && costGiven(c):
		return h, misused(c.Command, fmt.Errorf("the --argon2 flags do not go with --scheme %s", scheme))
	case scheme == manage.Foreign && !c.Bool("secret-stdin"):
		return h, misused(c.Command, errors.New("--scheme foreign needs --secret-stdin"))
	}
	if c.IsSet("scheme") {
		h.Scheme = scheme
	}
	h.Cost, err = costOf(c)
	return h, err
}

// withWait gives a verb that edits the flag --wait, the one whose value may be left out.
func withWait(verb *cli.Command) *cli.Command {
	verb.Flags = append(verb.Flags, textFlag("wait", "the `DURATION` to wait for a fleet's hosts"))
	return verb
}
