package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

const (
	argon2idScheme = "argon2id"
	sha256Scheme   = "sha256"
)

func costFlags() []cli.Flag {
	cost := shadow.DefaultCost()
	return []cli.Flag{
		&cli.UintFlag{Name: "argon2-memory", Usage: "argon2id's memory, in `KIB`", Value: uint(cost.MemoryKiB), Base: 10},
		&cli.UintFlag{Name: "argon2-passes", Usage: "argon2id's `N` passes over that memory", Value: uint(cost.Passes), Base: 10},
		&cli.UintFlag{Name: "argon2-threads", Usage: "argon2id's `N` threads", Value: uint(cost.Threads), Base: 10},
	}
}

func costOf(c *cli.Context) (shadow.Cost, error) {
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

func hashingFlags() []cli.Flag {
	scheme := &cli.StringFlag{Name: "scheme", Usage: "the hash's `SCHEME`: argon2id or, for a generated token, sha256", Value: argon2idScheme}
	return append([]cli.Flag{scheme}, costFlags()...)
}

// hashing is how a new secret is to be stored.
type hashing struct {
	scheme                 string
	cost                   shadow.Cost
	schemeGiven, costGiven bool
}

func hashingOf(c *cli.Context) (h hashing, err error) {
	h = hashing{
		scheme: c.String("scheme"), schemeGiven: c.IsSet("scheme"),
		costGiven: slices.ContainsFunc(costFlags(), func(f cli.Flag) bool { return c.IsSet(f.Names()[0]) }),
	}
	switch {
	case h.scheme != argon2idScheme && h.scheme != sha256Scheme:
		return h, misused(c.Command, errors.New("--scheme must be argon2id or sha256"))
	case h.scheme == sha256Scheme && h.costGiven:
		return h, misused(c.Command, errors.New("the --argon2 flags do not go with --scheme sha256"))
	}
	h.cost, err = costOf(c)
	return h, err
}

func (h hashing) hash(secret []byte) (credential shadow.Credential, err error) {
	if h.scheme == sha256Scheme {
		credential, err = shadow.NewSHA256Credential(secret)
	} else {
		credential, err = shadow.NewCredential(secret, h.cost)
	}
	if err != nil {
		return credential, refusal{err}
	}
	return credential, nil
}

// describes reports whether a stored hash agrees with the flags that were given.
func (h hashing) describes(stored shadow.Hash) bool {
	if h.costGiven {
		return strings.HasPrefix(stored.Text(), fmt.Sprintf("$argon2id$v=19$m=%d,t=%d,p=%d$", h.cost.MemoryKiB, h.cost.Passes, h.cost.Threads))
	}
	return !h.schemeGiven || stored.Scheme() == h.scheme
}
