package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/tokend/tokend/shadow"
)

func secretStdinFlag() cli.Flag {
	return switchFlag("secret-stdin", "read the secret from stdin, less one trailing line end")
}

// secretToStore returns the secret on stdin or, without --secret-stdin, a new token.
func secretToStore(c *cli.Context) ([]byte, error) {
	if !c.Bool("secret-stdin") {
		return shadow.GenerateToken(), nil
	}
	secret, err := readSecret()
	if err != nil {
		return nil, err
	}
	if err := shadow.CheckSecret(secret); err != nil {
		return nil, refusal{err}
	}
	warnOfStrayBytes(secret)
	return secret, nil
}

// readSecret reads enough of stdin to tell that a secret is too long, and no more.
func readSecret() ([]byte, error) {
	if term.IsTerminal(syscall.Stdin) {
		return promptForSecret()
	}
	secret, err := io.ReadAll(io.LimitReader(os.Stdin, int64(shadow.MaxSecretLen+len("\r\n")+1)))
	if err != nil {
		return nil, fmt.Errorf("cannot read the secret: %w", err)
	}
	if line, found := bytes.CutSuffix(secret, []byte("\n")); found {
		secret = bytes.TrimSuffix(line, []byte("\r"))
	}
	return secret, nil
}

func promptForSecret() ([]byte, error) {
	state, err := term.GetState(syscall.Stdin)
	if err != nil {
		return nil, err
	}
	// Dying of a signal would leave the terminal without its echo.
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	defer signal.Stop(interrupted)

	fmt.Fprint(os.Stderr, "Secret: ")
	defer fmt.Fprintln(os.Stderr)
	var secret []byte
	typed := make(chan error, 1)
	go func() {
		var err error
		secret, err = term.ReadPassword(syscall.Stdin)
		typed <- err
	}()
	select {
	case err := <-typed:
		return secret, err
	case <-interrupted:
		return nil, errors.Join(errors.New("interrupted"), term.Restore(syscall.Stdin, state))
	}
}

// warnOfStrayBytes points out what an editor or a paste may have added. It
// cannot be trimmed, since a secret may hold any byte.
func warnOfStrayBytes(secret []byte) {
	for _, mark := range []string{"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"} {
		if bytes.HasPrefix(secret, []byte(mark)) {
			warn("the secret starts with a byte order mark, which counts as part of it")
		}
	}
	if len(bytes.TrimSpace(secret)) < len(secret) {
		warn("the secret starts or ends with white space, which counts as part of it")
	} else if bytes.ContainsAny(secret, "\r\n") {
		warn("the secret has several lines, which all count as part of it")
	}
}
