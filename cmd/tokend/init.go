package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

func initVerb() *cli.Command {
	return &cli.Command{
		Name:        "init",
		Usage:       "make a store with no tokens",
		Description: "Writes the file, and its directory, where it is missing or empty. Any other file\nstays as it is.",
		UsageText:   "tokend init --file ./token.shadow",
		Action:      initStore,
	}
}

func initStore(c *cli.Context) error {
	path := c.String("file")
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return explainStore(err)
	}
	written, err := shadow.Init(c.Context, path)
	if err := afterEdit(c, err); err != nil {
		return err
	}
	outcome := "unchanged"
	if written {
		outcome = "created"
	}
	_, err = fmt.Println(outcome, escape(path))
	return err
}
