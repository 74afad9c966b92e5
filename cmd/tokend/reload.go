package main

import (
	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/client"
)

func reloadVerb() *cli.Command {
	return &cli.Command{
		Name:  "reload",
		Usage: "have the daemon read its certificate and file again",
		Description: "Does what SIGHUP does, waits, and exits 3 if either is bad. For root and the\n" +
			"daemon's own user. An edit needs no reload.",
		UsageText: "tokend reload",
		Action: func(c *cli.Context) error {
			return explainDaemon(client.New(c.String("socket")).Reload(c.Context))
		},
	}
}
