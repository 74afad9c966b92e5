package main

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func historyVerb() *cli.Command {
	return &cli.Command{
		Name:      "history",
		Usage:     "list who changed which token, and when",
		ArgsUsage: "[ID]",
		Description: "Prints a line for each id of each edit, oldest first. Edits by other programs are\n" +
			"not recorded.",
		UsageText: "tokend history ci\n" +
			"tokend history --secret-stdin < leaked.txt\ntokend history --issuer shop --since 7d",
		Flags: []cli.Flag{
			findBySecretFlag(),
			textFlag("since", "only edits since `WHEN`: a date, a time, or a duration before now"),
			textFlag("issuer", "only the edits of the issuer with this `ID`"),
			jsonFlag(),
		},
		Action: printHistory,
	}
}

func printHistory(c *cli.Context) (err error) {
	filter := manage.Filter{IDs: c.Args().Slice()}
	if c.IsSet("issuer") {
		filter.Actor = manage.IssuerActor(c.String("issuer"))
	}
	if span, err := manage.ParseDuration(c.String("since")); err == nil {
		filter.Since = time.Now().Add(-span)
	} else if filter.Since, err = manage.ParseTime(c.String("since")); err != nil && c.IsSet("since") {
		return misused(c.Command, fmt.Errorf("--since: %w", err))
	}
	text, err := secretToFind(c)
	if err != nil {
		return err
	}
	h, err := currentHistory(c)
	if err != nil {
		return explainStore(err)
	}
	if text != nil {
		if filter.IDs, err = holdersOf(c, h, text); err != nil {
			return explainSearch(text, err)
		}
	}
	printed, err := printLines(c, h, filter)
	if err != nil || printed > 0 || text != nil || filter.Actor != "" || c.IsSet("since") {
		return explainStore(err)
	}
	// Without a line, only the store can tell a wrong path or id from one that was never edited.
	snapshot, err := readStore(c)
	if err == nil && c.NArg() > 0 && snapshot.ByID(c.Args().First()) == nil {
		err = explainStore(shadow.NoSuchID(c.Args().First()))
	}
	return err
}

// localHistory may lag a moment behind a fleet.
func localHistory(c *cli.Context) manage.History { return manage.History{Store: c.String("file")} }

// currentHistory first brings a fleet's host up to date, if it can.
func currentHistory(c *cli.Context) (manage.History, error) {
	backend, err := openBackend(c)
	if err != nil {
		return manage.History{}, err
	}
	defer backend.Close()
	if _, err := backend.History(c.Context); err != nil {
		warn("this host's history may lack the latest edits: " + err.Error())
	}
	return localHistory(c), nil
}

// holdersOf returns the ids that have, or once had, a generated or foreign token.
func holdersOf(c *cli.Context, h manage.History, text []byte) (ids []string, err error) {
	snapshot, _ := shadow.Read(c.String("file")) // the history outlives a store that is lost
	entries, err := manage.Find(cmp.Or(snapshot, new(shadow.Snapshot)), text)
	for _, e := range entries {
		ids = append(ids, e.ID())
	}
	for l, lineErr := range h.Lines(manage.Filter{Secret: text}) {
		if lineErr != nil {
			err = lineErr
		} else if !slices.Contains(ids, l.ID) {
			ids = append(ids, l.ID)
		}
	}
	if len(ids) > 0 {
		return ids, nil // printing their lines finds any damage again
	}
	return nil, explainStore(err)
}

// printLines prints as it reads, since there may be a million lines. It goes on
// past damaged ones, and then fails with the first.
func printLines(c *cli.Context, h manage.History, filter manage.Filter) (printed int, err error) {
	const rowsAtOnce = 1000
	out, asJSON := bufio.NewWriter(os.Stdout), c.Bool("json")
	rows := [][]string{{"TIME", "ACTOR", "VERB", "ID", "CHANGE"}}
	flushRows := func() {
		var table bytes.Buffer
		writeTable(&table, rows)
		out.Write(table.Bytes())
		rows = nil
	}
	// A filter would hide the lines that stand for lost ones, and so pass a part for the whole.
	filter.Lost = len(filter.IDs) > 0 || filter.Actor != "" || !filter.Since.IsZero()
	warnOfLoss := sync.OnceFunc(func() { warn("the history has lost lines, so some edits may be missing here") })
	for l, lineErr := range h.Lines(filter) {
		if lineErr != nil {
			err = cmp.Or(err, lineErr)
			continue
		} else if filter.Lost && l.ID == "" {
			warnOfLoss()
			continue
		}
		if printed++; asJSON {
			text, _ := json.Marshal(l, lenientJSON) // it was decoded from JSON
			before := ","
			if printed == 1 {
				before = "["
			}
			fmt.Fprint(out, before, "\n  ", display.EscapeJSON(string(text)))
		} else if rows = append(rows, historyRow(l)); len(rows) == rowsAtOnce {
			flushRows()
		}
	}
	switch {
	case asJSON && printed > 0:
		out.WriteString("\n]\n")
	case asJSON && err == nil:
		out.WriteString("[]\n")
	case printed > 0:
		flushRows()
	}
	return printed, cmp.Or(out.Flush(), err)
}

func historyRow(l manage.Line) []string {
	if l.Time.IsZero() {
		return []string{"-", "-", l.Verb, cmp.Or(l.ID, "-"), "lines are missing here"}
	}
	parts := []string{strings.TrimSpace(l.Change + " " + strings.Join(l.Fields, ", "))}
	add := func(name string, values ...string) {
		if text := strings.Join(values, " "); text != "" {
			parts = append(parts, name+" "+text)
		}
	}
	if slices.Contains(l.Fields, "disabled") {
		add("now", map[bool]string{true: "disabled", false: "enabled"}[l.Disabled])
	}
	add("owner", l.Owner)
	add("began", l.Began...)
	add("ended", l.Ended...)
	if l.Revive {
		add("with", "--revive")
	}
	return []string{formatTime(l.Time), l.Actor, l.Verb, l.ID, strings.Join(parts, "; ")}
}

// lastLine is for show, which works without a history. It returns the zero Line if none matches.
func lastLine(c *cli.Context, filter manage.Filter, matches func(manage.Line) bool) (last manage.Line) {
	var firstErr error
	for l, err := range localHistory(c).Lines(filter) {
		if firstErr = cmp.Or(firstErr, err); err == nil && matches(l) {
			last = l
		}
	}
	if firstErr != nil && !errors.Is(firstErr, fs.ErrPermission) { // more users may read the store than its history
		warn(firstErr.Error())
	}
	return last
}

// createdBy returns the actor that made e, or "" if that is not recorded.
func createdBy(c *cli.Context, e *shadow.Entry) string {
	l := lastLine(c, manage.Filter{IDs: []string{e.ID()}}, func(l manage.Line) bool {
		return l.Change == manage.Removed || l.Change == manage.Added && l.Verb != "restore"
	})
	if l.Change != manage.Added || e.Token().Created.After(l.Time) { // another program has made it since
		return ""
	}
	return l.Actor
}

// explainRevoked adds when and by whom to the error for an id, or else a token, that is not in the store.
func explainRevoked(c *cli.Context, id string, text []byte, err error) error {
	filter := manage.Filter{Secret: text}
	if text == nil {
		filter.IDs = []string{id}
	}
	l := lastLine(c, filter, func(l manage.Line) bool { return l.Change != "" })
	if l.Change == manage.Removed || text != nil && l.Ends(text) {
		return hinted{fmt.Errorf("%w; it was revoked %s", err, l.WhenAndWho()),
			"for more: " + display.Command("history", l.ID)}
	}
	return explainStore(explainSearch(text, err))
}
