package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

func createVerb() *cli.Command {
	return &cli.Command{
		Name:      "create",
		Usage:     "add a token and print it",
		ArgsUsage: "ID",
		Description: "Prints the token once, after it is stored. The sha256 scheme is for generated\n" +
			"tokens. The foreign scheme is for another system's random API key, which then works\n" +
			"without its id; it is not safe for a password.",
		UsageText: "tokend create ci --scope deploy --expires 90d --comment 'build server'\n" +
			"tokend create partner --rate 100/m --cidr 192.0.2.0/24\n" +
			"tokend create shop --secret-stdin --scheme foreign < key.txt",
		Flags: slices.Concat(fieldFlags(), []cli.Flag{expiresFlag(), secretStdinFlag(), reviveFlag(), jsonFlag()},
			hashingFlags()),
		Action: create,
	}
}

func create(c *cli.Context) (err error) {
	o := manage.CreateOptions{ID: c.Args().First(), Revive: c.Bool("revive")}
	if o.Fields, err = fieldsOf(c); err != nil {
		return err
	}
	if o.Secret, o.Hashing, err = secretToStore(c); err != nil {
		return err
	}
	err = editStore(c,
		func(ctx context.Context, m *manage.Manager) (manage.Result, error) { return m.Create(ctx, o) },
		func(r manage.Result) error { return printNewToken(c, r) })
	if errors.Is(err, manage.ErrExists) {
		if snapshot, _ := readStore(c); snapshot != nil && isOwner(snapshot.ByID(o.ID)) {
			return hinted{err, "that is an owner; give its token another id, and name the owner with --owner"}
		}
		return hinted{err, "to give it a new secret: " + display.Command("rotate", o.ID)}
	}
	return err
}

func rotateVerb() *cli.Command {
	return &cli.Command{
		Name:      "rotate",
		Usage:     "give a token a new secret and print it",
		ArgsUsage: "ID",
		Description: "Without --grace, every earlier secret ends now. Scopes and limits stay, and so does\n" +
			"the expiry unless --expires is given. A token can have four earlier secrets, and only\n" +
			"one live secret that is not a generated token. An expired secret gets no grace.",
		UsageText: "tokend rotate ci --grace 1h",
		Flags: append([]cli.Flag{graceFlag(), expiresFlag(), secretStdinFlag(), reviveFlag(), jsonFlag()},
			hashingFlags()...),
		Action: rotate,
	}
}

func rotate(c *cli.Context) (err error) {
	o := manage.RotateOptions{ID: c.Args().First(), Revive: c.Bool("revive")}
	if o.Grace, err = durationOf(c, "grace"); err != nil {
		return err
	}
	fields, err := fieldsOf(c)
	if err != nil {
		return err
	}
	o.Expires = fields.Expires
	if o.Secret, o.Hashing, err = secretToStore(c); err != nil {
		return err
	}
	return editStore(c,
		func(ctx context.Context, m *manage.Manager) (manage.Result, error) { return m.Rotate(ctx, o) },
		func(r manage.Result) error {
			if o.Grace > 0 && len(r.Entry.Token().Previous) == 0 {
				warn("the old secret had expired, so it gets no grace")
			}
			return printNewToken(c, r)
		})
}

// A newTokenReport is what create and rotate print.
type newTokenReport struct {
	admin.Token
	Secret string `json:"token,omitzero"`
}

func (r newTokenReport) rows() [][]string {
	if r.Secret == "" {
		return nil
	}
	return [][]string{{r.Secret}}
}

func printNewToken(c *cli.Context, r manage.Result) error {
	signal.Ignore(syscall.SIGPIPE) // a lost token must not go unmentioned
	d := admin.Describer{ByID: func(string) *shadow.Entry { return r.Owner }, Now: time.Now()}
	err := printReport(c, newTokenReport{d.Token(r.Entry), string(r.Secret)})
	if err != nil && r.Secret != nil {
		return hinted{fmt.Errorf("the token is stored but could not be printed: %w", err),
			"to get another: " + display.Command("rotate", r.Entry.ID())}
	}
	warnOfTokenProblems(r)
	return err
}

func generateVerb() *cli.Command {
	return &cli.Command{
		Name:        "generate",
		Usage:       "print a new token, and store nothing",
		Description: "For a secret that lives in a vault and reaches many hosts through \"tokend set\".",
		UsageText:   "tokend generate > token.txt",
		Action: func(*cli.Context) error {
			_, err := os.Stdout.Write(append(secret.Generate(), '\n'))
			return err
		},
	}
}
