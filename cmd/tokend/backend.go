package main

import (
	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow/manage"
)

// openBackend returns where the edits of --file go.
func openBackend(c *cli.Context) (manage.Backend, error) {
	return manage.File(c.String("file")), nil
}
