package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/manual"
)

// manualVerb is for the build, and so is hidden.
func manualVerb() *cli.Command {
	return &cli.Command{
		Name:      "manual",
		Hidden:    true,
		Usage:     "print the manual",
		ArgsUsage: "man|markdown",
		UsageText: "tokend manual man > tokend.1",
		Action: func(c *cli.Context) error {
			m, err := fullManual()
			if err != nil {
				return err
			}
			format := map[string]func() string{"man": m.Man, "markdown": m.Markdown}[c.Args().First()]
			_, err = os.Stdout.WriteString(format())
			return err
		},
	}
}

// commandLine reads fresh definitions, which no variable has given a value.
func commandLine() manual.Manual {
	m := manual.Manual{Summary: newApp().Usage, Flags: manual.FlagsOf(globalFlags(), flagChoices)}
	for _, verb := range verbs() {
		if !verb.Hidden {
			m.Verbs = append(m.Verbs, manual.VerbOf(verb, flagChoices))
		}
	}
	return m
}

func fullManual() (manual.Manual, error) {
	m := commandLine()
	reports, err := reportsByVerb()
	if err != nil {
		return m, err
	}
	for i, verb := range m.Verbs {
		report, described := reports[verb.Names[0]]
		if described != slices.ContainsFunc(verb.Flags, func(f manual.Flag) bool { return f.Name == "json" }) {
			return m, fmt.Errorf("the manual and %s disagree on whether it takes --json", verb.Names[0])
		}
		m.Verbs[i].Report = report
	}

	m.Version, m.Date = version, buildDate()
	m.Introduction = []string{
		"tokend checks the secrets of API tokens against the hashes in one file, the store. `tokend serve` is the daemon " +
			"that proxies and programs ask. The other verbs edit the store, with the daemon up or down, or ask the daemon. " +
			"An edit holds from the next request on, with no reload.",
		"Flags go before or after the arguments, and `--` ends them. Results go to stdout and all else to stderr. " +
			"A secret is never an argument: it is read from stdin, less one trailing LF or CRLF. " +
			"A duration is written like `90d`, `1d12h` or `30m`. A date means 00:00 UTC on that day. Times in JSON are RFC 3339.",
	}
	m.ExitCodes = []manual.Item{
		{Name: "0", Meaning: "Done, or accepted."},
		{Name: strconv.Itoa(exitRefused), Meaning: "Refused: a wrong secret, no such id, an id that exists, an edit that would lock an entry, or faults that `check` found."},
		{Name: strconv.Itoa(exitUsage), Meaning: "Wrong usage."},
		{Name: strconv.Itoa(exitFailed), Meaning: "Could not do it: the daemon is unreachable or busy, the file is bad, the lock was not free within 10 seconds, or I/O failed."},
	}
	m.Variables = []manual.Item{
		{Name: "EDITOR, VISUAL", Meaning: "The editor of `edit`: the first that is set, or else `vi`."},
		{Name: "TMPDIR", Meaning: "Where `edit` keeps its copy."},
	}
	m.Files = []manual.Item{
		{Name: defaultFile, Meaning: "The store."},
		{Name: defaultFile + ".lock", Meaning: "What writers hold with flock(2). It stays between edits; do not delete it."},
		{Name: defaultSocket, Meaning: "The daemon's socket. Under systemd, members of `tokend-clients` may use it."},
		{Name: defaultStateDir + "/last-use.json", Meaning: "Each token's last use on this host. Losing it costs only that history."},
	}
	m.SeeAlso = "`install.md`, `operating.md`, `file-format.md` and `http-api.md`, which the package puts in `/usr/share/doc/tokend`."
	return m, nil
}

// buildDate heeds SOURCE_DATE_EPOCH, so that two builds of one commit are alike.
func buildDate() string {
	date := time.Now()
	if seconds, err := strconv.ParseInt(os.Getenv("SOURCE_DATE_EPOCH"), 10, 64); err == nil {
		date = time.Unix(seconds, 0)
	}
	return date.UTC().Format(time.DateOnly)
}
