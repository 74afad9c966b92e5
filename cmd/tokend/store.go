package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/internal/check"
	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/cmd/tokend/internal/service"
	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// statusTimeout is how long a mere warning waits for a daemon's answer.
const statusTimeout = time.Second

// reduceGC is for a verb that parses the store once and exits. Nearly all
// that it allocates stays in use, so collecting at Go's usual pace frees little.
func reduceGC() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(1000)
	}
}

func readStore(c *cli.Context) (*shadow.Snapshot, error) {
	snapshot, err := shadow.Read(c.String("file"))
	return snapshot, explainStore(err)
}

// otherStore returns the file that the daemon serves, if one can be reached and that is not --file.
func otherStore(c *cli.Context) string {
	ctx, cancel := context.WithTimeout(c.Context, statusTimeout)
	defer cancel()
	daemon := client.New(c.String("socket"))
	defer daemon.Close()
	if status, err := daemon.Status(ctx); err == nil && !lockfile.SamePath(status.File, c.String("file")) {
		return status.File
	}
	return ""
}

// warnOfOtherStore takes the result of otherStore.
func warnOfOtherStore(c *cli.Context, other, consequence string) {
	if other != "" {
		warn(fmt.Sprintf("the daemon at %s serves %s, so %s", c.String("socket"), other, consequence))
	}
}

func explainStore(err error) error {
	switch _, explained := errors.AsType[hinted](err); {
	case explained:
	case errors.Is(err, shadow.ErrLost):
		return hinted{err, "`tokend restore BACKUP` brings it back; to start afresh instead, " +
			"move the file that ends in .history away"}
	case hasType[*manage.DamageError](err):
		return hinted{err, `put that line back from a copy, or replace it with {"verb":"lost"}; ` +
			"revoking works meanwhile"}
	case errors.Is(err, fs.ErrNotExist):
		return hinted{err, "name the store with --file or TOKEND_FILE, or make one with `tokend init`"}
	case errors.Is(err, fs.ErrPermission):
		return hinted{err, "run this as root or as the store's owner"}
	case errors.Is(err, shadow.ErrMirror):
		return hinted{err, "this host is in no fleet: run `tokend fleet join`, " +
			"or `tokend fleet leave --force` for an ordinary store"}
	case errors.Is(err, shadow.ErrNoSuchID):
		return hinted{err, "`tokend list` shows the ids, and letter case counts; " +
			"`tokend show --secret-stdin` finds a token's id"}
	}
	return err
}

// openBackend returns where the edits of --file go: to the fleet if this host has
// joined one, and otherwise to the file.
func openBackend(c *cli.Context) (*fleet.Backend, error) {
	var o fleet.Options
	if c.String("wait") != "" {
		wait, err := durationOf(c, "wait")
		if err != nil {
			return nil, err
		}
		o.Wait = max(wait, time.Nanosecond) // in the options, zero is the default
	}
	return fleet.Open(c.String("file"), o), nil
}

// An editFunc is one call of a Manager.
type editFunc func(context.Context, *manage.Manager) (manage.Result, error)

// editStore runs the edit of any verb, and calls printResult if it is stored.
func editStore(c *cli.Context, edit editFunc, printResult func(manage.Result) error) error {
	backend, err := openBackend(c)
	if err != nil {
		return explainStore(err)
	}
	defer backend.Close()
	// Asked after the edit, the daemon would first have to load the new file.
	other := make(chan string, 1)
	go func() { other <- otherStore(c) }()

	// A signal ends the waiting, but a token that is stored is still printed. A second one kills.
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	result, err := edit(ctx, manage.New(backend))
	if errors.Is(err, context.Canceled) && !result.Stored {
		err = errors.New("interrupted")
	}
	stop()

	err = finishEdit(c, result, err, printResult)
	if result.Stored {
		warnOfOtherStore(c, <-other, "it does not see this edit of "+c.String("file"))
	}
	return err
}

// editOrRehearse is editStore for a verb that has --dry-run.
func editOrRehearse(c *cli.Context, edit editFunc, printResult func() error) error {
	if !c.Bool("dry-run") {
		return editStore(c, edit, func(manage.Result) error { return printResult() })
	}
	backend, err := openBackend(c)
	if err == nil {
		defer backend.Close()
		_, err = edit(c.Context, manage.New(backend))
	}
	if err != nil {
		return explainEdit(err)
	}
	return printResult()
}

// finishEdit logs and prints an edit that is stored, even if it came with an error.
func finishEdit(c *cli.Context, result manage.Result, err error, printResult func(manage.Result) error) error {
	if !result.Stored {
		return explainEdit(err)
	}
	warnIfNotLogged(cmp.Or(service.LogEdit(c.Command.Name, result.Changed),
		service.LogEdit("disable", result.Disabled)))
	printErr := printResult(result)
	if result.Warning != nil {
		warn(result.Warning.Error())
	}
	for _, left := range result.Left {
		text := fmt.Sprintf("this leaves %s under the prefix %s, still valid where a scope or prefix is asked for",
			count(left.Tokens, "token"), secret.Quote(left.Prefix))
		if left.KeptIn != "" {
			text += "; the entry " + secret.Quote(left.KeptIn) + " keeps that rule"
		}
		warn(text)
	}
	for _, id := range result.Disabled {
		warn(secret.Quote(id) + " was locked, and this edit would have unlocked it, so it is disabled; " +
			"to switch it on: " + display.Command("enable", id))
	}
	if unconfirmed, ok := errors.AsType[*manage.UnconfirmedError](err); ok && unconfirmed.AddOnly {
		warn(err.Error())
		err = nil
	}
	if err != nil && printErr != nil {
		warn(printErr.Error())
	}
	return cmp.Or(explainEdit(err), printErr)
}

// explainEdit adds advice, in the words of the command line, to an error of package manage.
func explainEdit(err error) error {
	grace, isGrace := errors.AsType[*manage.GraceError](err)
	invalid, isInvalid := errors.AsType[*manage.InvalidError](err)
	switch {
	case isInvalid && invalid.Field == "issues":
		return hinted{err, "--issue-prefix makes an issuer, and `tokend set ID --no-issue` ends one"}
	case errors.Is(err, manage.ErrEnded):
		return hinted{err, "use a new token; --revive brings this one back, for whoever holds it"}
	case errors.Is(err, manage.ErrNoHistory):
		return hinted{err, "copy the history's backup beside the store; --revive restores without one, " +
			"revoked tokens too"}
	case errors.Is(err, manage.ErrNoSuchOwner):
		return hinted{err, "`tokend owner list` shows the owners, and `tokend owner set ID` makes one"}
	case errors.Is(err, manage.ErrHasTokens):
		return hinted{err, "--with-tokens deletes them too, and `tokend list --owner ID` shows them"}
	case hasType[*manage.UnconfirmedError](err):
		return hinted{err, "`tokend fleet status --wait` waits for them again"}
	case errors.Is(err, lockfile.ErrNotSynced):
		return hinted{err, "the edit is in force, but a power failure could undo it; check the disk"}
	case hasType[*manage.LockedError](err):
		return hinted{err, "a locked entry accepts nothing; fix it with `tokend edit`, " +
			"or remove it with `tokend delete`"}
	case isGrace && grace.Overlap:
		return hinted{err, "two chosen secrets cannot overlap, nor can foreign tokens: leave --grace out, " +
			"or move to a generated token"}
	case isGrace:
		return hinted{err, "leave --grace out, or first end the earlier secrets: " +
			display.Command("set --end-grace", grace.ID)}
	}
	return explainStore(err)
}

// warnOfTokenProblems warns if the token that was just written, or its owner, is disabled or
// expired, and if it has a placeholder such as "oauth2" for its id.
func warnOfTokenProblems(r manage.Result) {
	if shadow.IsPlaceholder(r.Entry.ID()) {
		warn(secret.Quote(r.Entry.ID()) + ": " + check.PlaceholderCaveat)
	}
	warnIfInactive(r.Entry)
	if r.Owner != nil {
		warnIfInactive(r.Owner)
	}
}

func warnIfInactive(e *shadow.Entry) {
	if e.Disabled() {
		warn(secret.Quote(e.ID()) + " is disabled; to switch it on: " + display.Command("enable", e.ID()))
	}
	if e.Expired(time.Now()) {
		warn(fmt.Sprintf("%s expired at %s", secret.Quote(e.ID()), formatTime(e.Expires())))
	}
}

// warnIfNotLogged takes the result of telling the journal about an edit.
func warnIfNotLogged(err error) {
	if err != nil {
		warn("the edit is stored, but not logged to the journal: " + err.Error())
	}
}
