package main

import (
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow/fleet"
)

// withWait gives a verb that edits the flag --wait, the one whose value may be left out.
func withWait(verb *cli.Command) *cli.Command {
	verb.Flags = append(verb.Flags, &cli.StringFlag{
		Name: "wait", Usage: "on a fleet, wait this `DURATION` for every host to confirm; by default 10s, or the lease",
	})
	return verb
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
