package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

func setVerb() *cli.Command {
	return &cli.Command{
		Name:      "set",
		Usage:     "make a token as given, and say whether that changed it",
		ArgsUsage: "ID",
		Description: "For configuration management: a second run prints \"unchanged\" and writes nothing.\n" +
			"What is not given stays, a list replaces the old one, and '' clears a list, a comment\n" +
			"or meta. A new id needs --secret-stdin.",
		UsageText: "tokend set ci --secret-stdin --scope deploy --expires 2030-01-31 < token.txt\n" +
			"tokend set ci --end-grace --cidr '' --rate none",
		Flags: slices.Concat(fieldFlags(), []cli.Flag{
			switchFlag("no-issue", "make an issuer an ordinary token"),
			textFlag("expires", "`WHEN` the token ends: a date, an RFC 3339 time or never"),
			secretStdinFlag(), graceFlag(), switchFlag("end-grace", "end every earlier secret now"), reviveFlag(),
			jsonFlag(),
		}, hashingFlags()),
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

func set(c *cli.Context) error {
	o, err := setOptionsOf(c)
	if err != nil {
		return err
	}
	err = editStore(c,
		func(ctx context.Context, m *manage.Manager) (manage.Result, error) { return m.Set(ctx, o) },
		func(r manage.Result) error {
			if len(r.Changed) > 0 {
				warnOfTokenProblems(r)
			}
			if o.Secret != nil && o.Grace == 0 {
				warnOfEarlierSecrets(r.Entry)
			}
			return printReport(c, setReport{ID: r.Entry.ID(), Changed: len(r.Changed) > 0})
		})
	if errors.Is(err, shadow.ErrNoSuchID) && exitCode(err) == exitRefused {
		return hinted{err, "a new id needs --secret-stdin"}
	}
	return err
}

func setOptionsOf(c *cli.Context) (o manage.SetOptions, err error) {
	o = manage.SetOptions{ID: c.Args().First(), EndGrace: c.Bool("end-grace"), Revive: c.Bool("revive")}
	if o.Hashing, err = hashingOf(c); err != nil {
		return o, err
	}
	if o.Grace, err = durationOf(c, "grace"); err != nil {
		return o, err
	}
	switch {
	case o.Grace > 0 && o.EndGrace:
		return o, misused(c.Command, errors.New("--grace contradicts --end-grace"))
	case !c.Bool("secret-stdin") && (o.Grace > 0 || o.Hashing != manage.Hashing{}):
		return o, misused(c.Command, errors.New("--grace, --scheme and the --argon2 flags need --secret-stdin"))
	}
	if o.Fields, err = fieldsOf(c); err != nil {
		return o, err
	}
	o.Secret, _, err = secretToStore(c)
	return o, err
}

// warnOfEarlierSecrets keeps "unchanged" from being read as "this is the only secret".
func warnOfEarlierSecrets(e *shadow.Entry) {
	if slices.ContainsFunc(e.Token().Previous, func(c shadow.Credential) bool { return c.Live(time.Now()) }) {
		warn(secret.Quote(e.ID()) + " still accepts an earlier secret; to end that now: " +
			display.Command("set --end-grace", e.ID()))
	}
}
