package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// An editFunc is one call of a Manager.
type editFunc func(context.Context, *manage.Manager) (manage.Result, error)

// editStore runs the edit of any verb, and calls printResult if it is stored.
func editStore(c *cli.Context, edit editFunc, printResult func(manage.Result) error) error {
	backend, err := openBackend(c)
	if err != nil {
		return explainStore(err)
	}
	defer closeBackend(backend)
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

func closeBackend(backend manage.Backend) {
	if closer, ok := backend.(io.Closer); ok {
		closer.Close() // the edit's outcome is known by now
	}
}

// finishEdit logs and prints an edit that is stored, even if it came with an error.
func finishEdit(c *cli.Context, result manage.Result, err error, printResult func(manage.Result) error) error {
	if !result.Stored {
		return explainEdit(err)
	}
	logEdit(c.Command.Name, result)
	printErr := printResult(result)
	for _, id := range result.Disabled {
		warn(shadow.Quote(id) + " was locked, and this edit would have unlocked it, so it is disabled; to switch it on: " + commandFor("enable", id))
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
	case hasType[*manage.UnconfirmedError](err):
		return hinted{err, "`tokend fleet status --wait` waits for them again"}
	case errors.Is(err, lockfile.ErrNotSynced):
		return hinted{err, "the edit is in force, but a power failure could undo it; check the disk"}
	case hasType[*manage.LockedError](err):
		return hinted{err, "a locked entry accepts nothing; fix it with `tokend edit`, or remove it with `tokend delete`"}
	case isGrace && grace.Overlap:
		return hinted{err, "two chosen secrets cannot overlap, nor can foreign tokens: leave --grace out, or move to a generated token"}
	case isGrace:
		return hinted{err, "leave --grace out, or first end the earlier secrets: " + commandFor("set --end-grace", grace.ID)}
	}
	return explainStore(err)
}

const placeholderCaveat = "git and other clients send this name with any token; while it is an id, they are refused unless the token is its own"

// warnOfTokenProblems warns if a token that was just written is disabled or expired, or
// has a placeholder such as "oauth2" for its id.
func warnOfTokenProblems(e *shadow.Entry) {
	if shadow.IsPlaceholder(e.ID()) {
		warn(shadow.Quote(e.ID()) + ": " + placeholderCaveat)
	}
	if e.Disabled() {
		warn(shadow.Quote(e.ID()) + " is disabled; to switch it on: " + commandFor("enable", e.ID()))
	}
	if e.Expired(time.Now()) {
		warn(fmt.Sprintf("%s expired at %s", shadow.Quote(e.ID()), formatTime(e.Expires())))
	}
}
