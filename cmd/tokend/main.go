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
)

// version is set by the linker.
var version = "devel"

const (
	exitRefused = 1
	exitUsage   = 2
	exitFailed  = 3
)

func main() {
	app := newApp()
	args, err := arrange(app, os.Args[1:])
	if err == nil {
		err = app.Run(append([]string{app.Name}, args...))
	}
	if err == nil {
		return
	}
	if !errors.Is(err, errReported) {
		fmt.Fprintln(os.Stderr, "tokend:", escape(err.Error()))
	}
	if h, ok := errors.AsType[hinted](err); ok {
		fmt.Fprintln(os.Stderr, "hint:", escape(h.hint))
	}
	os.Exit(exitCode(err))
}

// errReported ends a verb whose result, already on stdout, is a refusal.
var errReported = refusal{errors.New("refused")}

// An error's kind sets the exit code. One of neither kind means "could not do it".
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

func exitCode(err error) int {
	_, misused := errors.AsType[misuse](err)
	_, refused := errors.AsType[refusal](err)
	switch {
	case misused:
		return exitUsage
	case refused, errors.Is(err, shadow.ErrNoSuchID), errors.Is(err, shadow.ErrLocked):
		return exitRefused
	}
	return exitFailed
}
