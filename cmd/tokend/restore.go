package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

func restoreVerb() *cli.Command {
	return &cli.Command{
		Name:      "restore",
		Usage:     "add the tokens of a backup, but none that was revoked since",
		ArgsUsage: "BACKUP",
		Description: "Adds the entries that the store lacks, and changes no other. An entry that was\n" +
			"changed since the backup comes back disabled. A missing or bad store counts as\n" +
			"empty, and a bad one is kept aside.",
		UsageText: "tokend restore /var/backups/tokend/token.shadow --dry-run",
		Flags:     []cli.Flag{dryRunFlag(), reviveFlag(), jsonFlag()},
		Action:    restore,
	}
}

func dryRunFlag() cli.Flag { return switchFlag("dry-run", "say what would happen, and write nothing") }

func reviveFlag() cli.Flag {
	return switchFlag("revive", "ignore the history, and take secrets that were revoked")
}

func restore(c *cli.Context) error {
	backup, err := shadow.Read(c.Args().First())
	if errors.Is(err, shadow.ErrBad) {
		return refusal{fmt.Errorf("the backup %w", err)}
	} else if err != nil {
		return fmt.Errorf("the backup %w", err)
	}
	o := manage.RestoreOptions{Revive: c.Bool("revive"), DryRun: c.Bool("dry-run")}
	var r manage.RestoreResult
	return editOrRehearse(c,
		func(ctx context.Context, m *manage.Manager) (_ manage.Result, err error) {
			r, err = m.Restore(ctx, backup, o)
			return r.Result, err
		},
		func() error {
			report := restoreReport{
				DryRun: o.DryRun, Restored: storedIDs(r.Changed), Unchanged: storedIDs(r.Unchanged), Skipped: r.Skipped,
				Disabled: r.Suspect, Replaced: r.Replaced, From: r.From, To: r.To, LinesLost: r.LinesLost,
				BadStore: r.BadStore,
			}
			return printReport(c, report)
		})
}

func storedIDs(ids []string) (shown []string) {
	for _, id := range ids {
		shown = append(shown, secret.RedactStored(id))
	}
	return shown
}

type restoreReport struct {
	DryRun    bool            `json:"dry_run"`
	Restored  []string        `json:"restored"` // with those that are disabled or have a secret replaced
	Unchanged []string        `json:"unchanged"`
	Skipped   []manage.Remark `json:"skipped"`
	Disabled  []manage.Remark `json:"disabled"`
	Replaced  []manage.Remark `json:"replaced"`
	From      time.Time       `json:"history_begins,omitzero"`
	To        time.Time       `json:"history_ends,omitzero"`
	LinesLost bool            `json:"lines_lost"`
	BadStore  string          `json:"bad_store,omitzero"`
}

func (r restoreReport) rows() (rows [][]string) {
	add := func(format string, values ...any) { rows = append(rows, []string{fmt.Sprintf(format, values...)}) }
	addAll := func(name string, remarks []manage.Remark) {
		for _, remark := range remarks {
			add("%s: %s", name, remark)
		}
	}
	for _, id := range r.Restored {
		add("restored: %s", secret.Quote(id))
	}
	addAll("skipped", r.Skipped)
	addAll("disabled", r.Disabled)
	addAll("replaced", r.Replaced)
	if r.BadStore != "" {
		add("the bad store is kept as %s", r.BadStore)
	}
	if !r.From.IsZero() {
		add("the history begins at %s and ends at %s; no revocation outside that time is known", formatTime(r.From),
			formatTime(r.To))
	}
	add("%d restored (%d disabled, %d with a secret replaced), %d unchanged, %d skipped%s",
		len(r.Restored), len(r.Disabled), len(r.Replaced), len(r.Unchanged), len(r.Skipped), dryRunNote(r.DryRun))
	return rows
}

func dryRunNote(dryRun bool) string {
	if dryRun {
		return " (dry run: nothing was written)"
	}
	return ""
}
