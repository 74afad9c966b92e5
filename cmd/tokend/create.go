package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

func createVerb() *cli.Command {
	return &cli.Command{
		Name:        "create",
		Usage:       "add a token and print it",
		ArgsUsage:   "ID",
		Description: "The token is printed once, alone on stdout, and only after it is stored. With\n--secret-stdin nothing is printed. An id that exists is refused.",
		UsageText:   "tokend create ci --scope deploy --expires 90d --comment 'build server'\ntokend create legacy --secret-stdin < secret.txt",
		Flags: append([]cli.Flag{
			scopeFlag("a `SCOPE` that the token holds"), expiresFlag(), commentFlag(), secretStdinFlag(),
		}, hashingFlags()...),
		Action: create,
	}
}

func create(c *cli.Context) (err error) {
	t := shadow.Token{ID: c.Args().First()}
	if err := shadow.CheckID(t.ID); err != nil {
		return refusal{err}
	}
	if t.Scopes, err = scopesOf(c); err != nil {
		return refusal{err}
	}
	if t.Comment, err = commentOf(c); err != nil {
		return err
	}
	now := time.Now()
	if t.Expires, err = expiresOf(c, now); err != nil {
		return err
	}
	secret, credential, err := newSecret(c)
	if err != nil {
		return err
	}
	t.Current, t.Created = credential, now.UTC().Truncate(time.Second)
	err = shadow.EditOrCreate(c.Context, c.String("file"), func(d *shadow.Draft) error {
		if d.Has(t.ID) {
			return hinted{refusal{fmt.Errorf("%s exists already", shadow.Quote(t.ID))}, "to give it a new secret: " + commandFor("rotate", t.ID)}
		}
		_, err := d.Put(t)
		return err
	})
	return handOver(c, t, secret, err)
}

func rotateVerb() *cli.Command {
	return &cli.Command{
		Name:        "rotate",
		Usage:       "give a token a new secret and print it",
		ArgsUsage:   "ID",
		Description: "Without --grace, every earlier secret ends now. Scopes stay, and so does the\nexpiry unless --expires is given. A token can have four earlier secrets, and only\none live secret that is not a generated token. An expired secret gets no grace.",
		UsageText:   "tokend rotate ci --grace 1h",
		Flags:       append([]cli.Flag{graceFlag(), expiresFlag(), secretStdinFlag()}, hashingFlags()...),
		Action:      rotate,
	}
}

func rotate(c *cli.Context) error {
	grace, err := durationOf(c, "grace")
	if err != nil {
		return err
	}
	expires, err := expiresOf(c, time.Now())
	if err != nil {
		return err
	}
	secret, credential, err := newSecret(c)
	if err != nil {
		return err
	}
	if c.Bool("secret-stdin") && isCurrentSecret(c, secret) {
		return refusal{errors.New("that is the token's current secret, so rotating to it would revoke nothing")}
	}
	var t shadow.Token
	err = shadow.Edit(c.Context, c.String("file"), func(d *shadow.Draft) (err error) {
		if t, err = getToken(d, c.Args().First()); err != nil {
			return err
		}
		now := time.Now()
		t.Rotate(credential, now, after(now, grace))
		if c.IsSet("expires") {
			t.Expires = expires
		}
		_, err = d.Put(t)
		return explainGrace(t, err)
	})
	if err == nil && grace > 0 && len(t.Previous) == 0 {
		warn("the old secret had expired, so it gets no grace")
	}
	return handOver(c, t, secret, err)
}

// isCurrentSecret leaves every fault of the store to the edit.
func isCurrentSecret(c *cli.Context, secret []byte) bool {
	snapshot, err := readStore(c)
	if err != nil {
		return false
	}
	e := snapshot.ByID(c.Args().First())
	return e != nil && e.Token().Current.Holds(secret)
}

// explainGrace advises on a token that was refused for its earlier secrets.
func explainGrace(t shadow.Token, err error) error {
	switch {
	case !errors.Is(err, shadow.ErrLocked) || len(t.Previous) == 0:
		return err
	case t.Current.Key == "" && t.Previous[0].Key == "":
		return hinted{err, "two chosen secrets cannot overlap: leave --grace out, or move to a generated token"}
	}
	return hinted{err, "leave --grace out, or first end the earlier secrets: " + commandFor("set --end-grace", t.ID)}
}

// newSecret does the slow work, before the writers' lock is taken.
func newSecret(c *cli.Context) ([]byte, shadow.Credential, error) {
	h, err := hashingOf(c)
	if err != nil {
		return nil, shadow.Credential{}, err
	}
	secret, err := secretToStore(c)
	if err != nil {
		return nil, shadow.Credential{}, err
	}
	credential, err := h.hash(secret)
	return secret, credential, err
}

// handOver prints a generated token if, and only if, the edit has stored it.
func handOver(c *cli.Context, t shadow.Token, secret []byte, editErr error) error {
	if editErr == nil && !c.Bool("secret-stdin") {
		signal.Ignore(syscall.SIGPIPE) // a lost token must not go unmentioned
		if _, err := os.Stdout.Write(append(secret, '\n')); err != nil {
			return hinted{fmt.Errorf("the token is stored but could not be printed: %w", err), "to get another: " + commandFor("rotate", t.ID)}
		}
	}
	if editErr == nil {
		warnIfUnusable(t)
	}
	return afterEdit(c, editErr)
}

func generateVerb() *cli.Command {
	return &cli.Command{
		Name:        "generate",
		Usage:       "print a new token, and store nothing",
		Description: "For a secret that lives in a vault and reaches many hosts through \"tokend set\".",
		UsageText:   "tokend generate > token.txt",
		Action: func(*cli.Context) error {
			_, err := os.Stdout.Write(append(shadow.GenerateToken(), '\n'))
			return err
		},
	}
}
