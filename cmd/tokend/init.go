package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/shadow"
)

func initVerb() *cli.Command {
	return &cli.Command{
		Name:  "init",
		Usage: "make a store with no tokens",
		Description: "Writes the file, and its directory, where it is missing or empty. Any other file\n" +
			"stays as it is.",
		UsageText: "tokend init --file ./token.shadow",
		Action:    initStore,
	}
}

func initStore(c *cli.Context) error {
	path := c.String("file")
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return explainStore(err)
	}
	written, err := shadow.Init(c.Context, path)
	if err != nil {
		return explainEdit(err)
	}
	warnOfOtherStore(c, otherStore(c), "it does not see this edit of "+path)
	outcome := "unchanged"
	if written {
		outcome = "created"
	}
	_, err = fmt.Println(outcome, display.Escape(path))
	return err
}
