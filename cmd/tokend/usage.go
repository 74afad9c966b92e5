package main

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/shadow/fleet"
)

func usageVerb() *cli.Command {
	return &cli.Command{
		Name:  "usage",
		Usage: "report a month's requests, by token or by owner",
		Description: "Lists the busiest first. Months are in UTC. A token counts under the owner that it\n" +
			"had at the time, even if it has since been deleted.",
		UsageText: "tokend usage\ntokend usage --month 2026-12 --by owner --csv",
		Flags: []cli.Flag{
			textFlag("month", "the `MONTH`, such as 2026-12, instead of this one"),
			&cli.StringFlag{Name: "by", Value: "token", Usage: "one row for each `KIND`: token or owner"},
			textFlag("owner", "only the tokens of the owner with this `ID`"),
			stateDirFlag(), localFlag(), switchFlag("csv", "print CSV, with a header"), jsonFlag(),
		},
		Action: reportUsage,
	}
}

func reportUsage(c *cli.Context) error {
	query, err := usageQuery(c)
	if err != nil {
		return misused(c.Command, err)
	}
	// A month's usage holds wherever the store is now, so the store is checked only if it is named.
	reader := usageReader(c)
	if !c.IsSet("file") {
		reader.Store = ""
	}
	report, err := reader.Report(query)
	if errors.Is(err, fs.ErrNotExist) {
		return hinted{err, "the daemon makes it when it starts; give the same --state-dir as to `tokend serve`"}
	} else if err != nil {
		return err
	}
	if warnOfUnreported(report.Unreported); !c.Bool("json") {
		fmt.Fprintf(os.Stderr, "Usage in %s, up to %s.\n", report.Month, formatTime(report.AsOf))
	}
	if c.Bool("csv") {
		return csv.NewWriter(os.Stdout).WriteAll(usageRows(report, "id,owner,requests,cost,refused", spreadsheetText))
	}
	return printReport(c, (*usageReport)(report))
}

func usageQuery(c *cli.Context) (query usage.Query, err error) {
	query.ByOwner = c.String("by") == "owner"
	switch {
	case !query.ByOwner && c.String("by") != "token":
		return query, errors.New("--by must be token or owner")
	case c.Bool("csv") && c.Bool("json"):
		return query, errors.New("give --csv or --json, not both")
	case c.IsSet("owner") && c.String("owner") == "":
		return query, errors.New("--owner needs an id")
	}
	if want := c.String("owner"); want != "" {
		query.Keep = func(_, owner, _ string) bool { return owner == want }
	}
	if c.IsSet("month") {
		query.Month, err = usage.ParseMonth(c.String("month"))
	}
	return query, err
}

type usageReport usage.Report

func (r *usageReport) rows() [][]string {
	orDash := func(id string) string { return cmp.Or(id, "-") }
	return usageRows((*usage.Report)(r), "ID,OWNER,REQUESTS,COST,REFUSED", orDash)
}

func usageRows(report *usage.Report, header string, cell func(id string) string) [][]string {
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	rows := [][]string{strings.Split(header, ",")}
	for _, r := range report.Rows {
		rows = append(rows, []string{cell(r.ID), cell(r.Owner), number(r.Requests), number(r.Cost), number(r.Refused)})
	}
	return rows
}

// spreadsheetText puts an apostrophe before an id that a spreadsheet would run as a
// formula, and before one that starts with an apostrophe, so that no two ids become the same.
func spreadsheetText(id string) string {
	if id != "" && strings.ContainsRune("=+-@'", rune(id[0])) {
		return "'" + id
	}
	return id
}

func stateDirFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "state-dir", Usage: "the `DIR` in which the daemon keeps usage.db",
		Value: defaultStateDir, EnvVars: []string{"TOKEND_STATE_DIR"}, TakesFile: true,
	}
}

func usageReader(c *cli.Context) usage.Reader {
	reader := usage.Reader{Dir: c.String("state-dir"), Store: c.String("file")}
	if !c.Bool("local") {
		// It connects only on a mirror, and then until the verb ends.
		reader.Fleet = fleet.Open(c.String("file"), fleet.Options{})
	}
	return reader
}

func localFlag() cli.Flag { return switchFlag("local", "count this host alone, and not its fleet") }

// useOf returns the use of the ids from first to last. With an error it is nil, which a
// report shows as unknown. On a fleet it warns of what is missing.
func useOf(c *cli.Context, first, last string) (*usage.Activity, error) {
	activity, err := usageReader(c).Activity(first, last)
	if err == nil {
		warnOfUnreported(activity.Unreported)
	} else if !c.Bool("local") && fleet.Joined(c.String("file")) {
		warn("the fleet's use is unknown, and --local gives this host's: " + err.Error())
	}
	return activity, err
}

func warnOfUnreported(hosts []string) {
	if len(hosts) > 0 {
		warn("these hosts have not reported their latest use: " + strings.Join(hosts, ", "))
	}
}
