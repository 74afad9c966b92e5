package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

const (
	defaultFile     = "/etc/tokend/token.shadow"
	defaultSocket   = "/run/tokend/tokend.sock"
	defaultStateDir = "/var/lib/tokend"
)

// verbs are the one definition of the command line. In each, UsageText holds
// the examples, one a line, and ArgsUsage is also the rule for the arguments:
// "" for none, "ID" for one, "[ID]" for at most one, "ID..." for at least one,
// and "a|b" for one of those words.
func verbs() []*cli.Command {
	return []*cli.Command{
		serveVerb(),
		withWait(adminVerb()),
		initVerb(),
		withWait(createVerb()),
		withWait(rotateVerb()),
		withWait(setVerb()),
		generateVerb(),
		withWait(disableVerb()),
		withWait(enableVerb()),
		withWait(deleteVerb()),
		listVerb(),
		showVerb(),
		verifyVerb(),
		checkVerb(),
		withWait(editVerb()),
		withWait(importVerb()),
		statusVerb(),
		cacheVerb(),
		reloadVerb(),
		fleetInitVerb(),
		fleetJoinVerb(),
		fleetStatusVerb(),
		fleetForgetVerb(),
		fleetLeaveVerb(),
		syncVerb(),
		completionVerb(),
		manualVerb(),
		helpVerb(),
	}
}

// globalFlags are taken by every verb, so that a script can always pass them.
func globalFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "file", Usage: "the token store, at `PATH`", Value: defaultFile, EnvVars: []string{"TOKEND_FILE"}, TakesFile: true},
		&cli.StringFlag{Name: "socket", Usage: "the daemon's unix socket, at `PATH`", Value: defaultSocket, EnvVars: []string{"TOKEND_SOCKET"}, TakesFile: true},
	}
}

func newApp() *cli.App {
	app := &cli.App{
		Name:    "tokend",
		Usage:   "verify API tokens at the speed of a cache, and revoke them at once",
		Version: version,
		Flags:   globalFlags(),
		// The library's own help would take an id such as "h" for a call for help.
		HideHelp:              true,
		CustomAppHelpTemplate: appHelp,
		ExitErrHandler:        func(*cli.Context, error) {}, // main reports and exits
		OnUsageError:          func(_ *cli.Context, err error, _ bool) error { return misuse{err} },
		Commands:              verbs(),
	}
	for _, verb := range app.Commands {
		verb.Flags = append(verb.Flags, globalFlags()...)
		verb.HideHelp, verb.CustomHelpTemplate = true, verbHelp
		verb.Before = checkUsage
		verb.OnUsageError = func(_ *cli.Context, err error, _ bool) error { return misused(verb, err) }
	}
	return app
}

func misused(verb *cli.Command, err error) error {
	return hinted{misuse{err}, "see `tokend help " + verb.Name + "`"}
}

// checkUsage does not repeat a stray argument, which may well be a secret.
func checkUsage(c *cli.Context) error {
	name, rule := c.Command.Name, c.Command.ArgsUsage
	bySecret := c.Bool("secret-stdin") && slices.Contains([]string{"show", "disable", "delete"}, name)
	switch {
	case bySecret && c.NArg() > 0:
		return misused(c.Command, fmt.Errorf("%s takes either an id or --secret-stdin", name))
	case rule == "" && c.NArg() > 0:
		return misused(c.Command, fmt.Errorf("%s takes no argument", name))
	case rule != "" && rule[0] != '[' && c.NArg() == 0 && !bySecret,
		strings.Contains(rule, "|") && !slices.Contains(strings.Split(rule, "|"), c.Args().First()):
		return misused(c.Command, fmt.Errorf("%s needs %s", name, rule))
	case !strings.HasSuffix(rule, "...") && c.NArg() > 1:
		return misused(c.Command, fmt.Errorf("%s takes one argument, not %d", name, c.NArg()))
	case name == "help" || name == "generate" || name == "completion": // they use no path
	case c.String("file") == "":
		return misused(c.Command, errors.New("--file or TOKEND_FILE is empty"))
	case c.String("socket") == "":
		return misused(c.Command, errors.New("--socket or TOKEND_SOCKET is empty"))
	}
	return nil
}
