package main

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

func setVerb() *cli.Command {
	return &cli.Command{
		Name:      "set",
		Usage:     "make a token as given, and say whether that changed it",
		ArgsUsage: "ID",
		Description: "For configuration management: a second run prints \"unchanged\" and writes nothing.\n" +
			"What is not given stays. A new id needs --secret-stdin. --scope '' takes every\nscope away.",
		UsageText: "tokend set ci --secret-stdin --scope deploy --expires 2030-01-31 < token.txt\ntokend set ci --end-grace",
		Flags: append([]cli.Flag{
			secretStdinFlag(), scopeFlag("a `SCOPE` that the token holds, in place of those it had"),
			&cli.StringFlag{Name: "expires", Usage: "`WHEN` the token ends: a date, an RFC 3339 time or never"},
			commentFlag(), graceFlag(), switchFlag("end-grace", "end every earlier secret now"), jsonFlag(),
		}, hashingFlags()...),
		Action: set,
	}
}

type setReport struct {
	ID      string `json:"id"`
	Changed bool   `json:"changed"`
}

func (r setReport) rows() [][]string {
	if r.Changed {
		return [][]string{{"changed"}}
	}
	return [][]string{{"unchanged"}}
}

// A setting is what set was asked for, and the results of its slow work.
type setting struct {
	given   func(flag string) bool
	wanted  shadow.Token
	grace   time.Duration
	endAll  bool // of the earlier secrets
	hashing hashing
	secret  []byte // nil to leave it

	compared shadow.Credential // the stored secret that secret was compared with
	same     bool
}

// errNeedsHashing ends an edit that has met a secret which it must first
// compare, so that the hashing is done outside the writers' lock.
var errNeedsHashing = errors.New("other writers keep changing this token's secret; try again")

func set(c *cli.Context) error {
	s, err := settingOf(c)
	if err != nil {
		return err
	}
	edit := shadow.EditOrCreate
	if s.secret == nil {
		edit = shadow.Edit
	}
	var t shadow.Token
	result := setReport{ID: s.wanted.ID}
	const attempts = 10
	for range attempts {
		err = edit(c.Context, c.String("file"), func(d *shadow.Draft) (err error) {
			if t, err = s.apply(d); err == nil {
				result.Changed, err = d.Put(t)
			}
			return explainGrace(t, err)
		})
		if !errors.Is(err, errNeedsHashing) {
			break
		}
		if err := s.compare(t.Current); err != nil {
			return err
		}
	}
	if err := afterEdit(c, err); err != nil {
		return err
	}
	if result.Changed {
		warnIfUnusable(t)
	}
	return printReport(c, result)
}

func settingOf(c *cli.Context) (s *setting, err error) {
	s = &setting{given: c.IsSet, wanted: shadow.Token{ID: c.Args().First()}, endAll: c.Bool("end-grace")}
	if s.hashing, err = hashingOf(c); err != nil {
		return nil, err
	}
	if s.grace, err = durationOf(c, "grace"); err != nil {
		return nil, err
	}
	_, notDuration := parseDuration(c.String("expires"))
	switch {
	case notDuration == nil:
		return nil, misused(c.Command, errors.New("--expires takes no duration here, since it would move on each run; give a date, a time or never"))
	case s.grace > 0 && s.endAll:
		return nil, misused(c.Command, errors.New("--grace contradicts --end-grace"))
	case !c.Bool("secret-stdin") && (s.grace > 0 || s.hashing.schemeGiven || s.hashing.costGiven):
		return nil, misused(c.Command, errors.New("--grace, --scheme and the --argon2 flags need --secret-stdin"))
	}
	if s.wanted.Expires, err = expiresOf(c, time.Now()); err != nil {
		return nil, err
	}
	if s.wanted.Comment, err = commentOf(c); err != nil {
		return nil, err
	}
	if err := shadow.CheckID(s.wanted.ID); err != nil {
		return nil, refusal{err}
	}
	if !slices.Equal(c.StringSlice("scope"), []string{""}) {
		if s.wanted.Scopes, err = scopesOf(c); err != nil {
			return nil, refusal{err}
		}
	}
	if c.Bool("secret-stdin") {
		s.secret, err = secretToStore(c)
	}
	return s, err
}

// compare learns whether stored is the wanted secret, and hashes that if a new hash is needed.
func (s *setting) compare(stored shadow.Credential) (err error) {
	s.compared, s.same = stored, stored.Holds(s.secret)
	if s.same && s.hashing.describes(stored.Hash) {
		s.wanted.Current = stored
		return nil
	}
	s.wanted.Current, err = s.hashing.hash(s.secret)
	return err
}

// apply returns the token as it is to be or, with errNeedsHashing, as it is.
func (s *setting) apply(d *shadow.Draft) (t shadow.Token, err error) {
	now, isNew := time.Now(), !d.Has(s.wanted.ID)
	switch {
	case isNew && s.secret == nil:
		return t, hinted{fmt.Errorf("%w: %s", shadow.ErrNoSuchID, shadow.Quote(s.wanted.ID)), "a new id needs --secret-stdin"}
	case isNew:
		t = shadow.Token{ID: s.wanted.ID, Created: now.UTC().Truncate(time.Second)}
	default:
		if t, err = getToken(d, s.wanted.ID); err != nil {
			return shadow.Token{}, err
		}
	}

	switch {
	case s.secret == nil:
	case s.wanted.Current == shadow.Credential{} || t.Current != s.compared:
		return t, errNeedsHashing
	case isNew || s.same:
		t.Current = s.wanted.Current
	default:
		t.Rotate(s.wanted.Current, now, after(now, s.grace))
	}
	if s.endAll {
		t.Previous = nil
	}
	if s.given("scope") {
		t.Scopes = s.wanted.Scopes
	}
	if s.given("expires") {
		t.Expires = s.wanted.Expires
	}
	if s.given("comment") {
		t.Comment = s.wanted.Comment
	}
	return t, nil
}
