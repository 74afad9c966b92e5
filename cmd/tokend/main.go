// Command tokend verifies API tokens against a token.shadow file, and manages
// that file. docs/cli.md is its reference.
//
// This package holds flags, wiring and output; the rules are in the packages
// that it calls. Results go to stdout and all else to stderr. No secret is taken
// from the command line, and none is printed but a token that was just generated.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// version is set by the linker.
var version = "devel"

const (
	exitRefused     = 1
	exitUsage       = 2
	exitFailed      = 3
	exitUnconfirmed = 4
)

func main() {
	app := newApp()
	args, err := reorderArgs(app, os.Args[1:])
	if err == nil {
		err = app.Run(append([]string{app.Name}, args...))
	}
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		fmt.Fprintln(os.Stderr, "tokend:", printable(err.Error()))
	}
	if h, ok := errors.AsType[hinted](err); ok {
		fmt.Fprintln(os.Stderr, "hint:", printable(h.hint))
	}
	os.Exit(exitCode(err))
}

// errReported ends a verb whose result, already on stdout, is a refusal.
var errReported = refusal{errors.New("refused")}

// These mark the command line's own errors for exitCode.
type (
	refusal struct{ error }
	misuse  struct{ error }
)

// A hinted error says what to try next.
type hinted struct {
	error
	hint string
}

func (h hinted) Unwrap() error { return h.error }

// exitCode maps every error to its exit code.
func exitCode(err error) int {
	switch {
	case err == nil:
		return 0
	case hasType[misuse](err):
		return exitUsage
	case hasType[*manage.UnconfirmedError](err): // before "no such id", which a repeated revocation gives too
		return exitUnconfirmed
	case hasType[refusal](err), hasType[*manage.InvalidError](err), hasType[*manage.ConflictError](err),
		errors.Is(err, manage.ErrExists), errors.Is(err, manage.ErrSameSecret),
		errors.Is(err, shadow.ErrNoSuchID), errors.Is(err, shadow.ErrLocked):
		return exitRefused
	}
	return exitFailed
}

func hasType[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}
