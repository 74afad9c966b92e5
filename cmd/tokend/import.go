package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

const nothingImported = "nothing was imported: "

func importVerb() *cli.Command {
	return &cli.Command{
		Name:      "import",
		Usage:     "bring another system's secrets over",
		ArgsUsage: "FILE",
		Description: "Imports every account or, if one is refused, none. Hashes are copied as they are,\n" +
			"and plaintext is hashed. Importing a file again changes nothing. A CSV file's header\n" +
			"names id, one of sha256, token and hash, and any of scopes, expires, disabled,\n" +
			"comment, rate and cidrs.\n" +
			"FILE is - for stdin, and holds at most 64 MiB and 1,000,000 entries.",
		UsageText: "tokend import keys.csv --from csv\n" +
			"tokend import .htpasswd --from htpasswd --scope registry\n" +
			"tokend import /etc/proxmox-backup/token.shadow --from proxmox --dry-run\n" +
			"tokend import - --from pgbouncer --skip-unsupported < userlist.txt",
		Flags: append([]cli.Flag{
			&cli.StringFlag{Name: "from", Usage: "the file's `FORMAT`: " + formatNames},
			&cli.StringFlag{Name: "user-cfg", Usage: "Proxmox's user.cfg, at `PATH`, if it is not next to FILE", TakesFile: true},
			scopeFlag("a `SCOPE` for the ids that are added"),
			switchFlag("dry-run", "say what would happen, and write nothing"),
			switchFlag("skip-unsupported", "leave out the accounts that tokend cannot verify"),
			switchFlag("overwrite", "replace the secrets of ids that exist, and end their earlier ones"),
			jsonFlag(),
		}, costFlags()...),
		Action: importFile,
	}
}

type importReport struct {
	DryRun      bool            `json:"dry_run"`
	Added       []string        `json:"added"`
	Unchanged   []string        `json:"unchanged"`
	Overwritten []string        `json:"overwritten"`
	Skipped     []manage.Remark `json:"skipped"`
	Warnings    []manage.Remark `json:"warnings"`
}

func (r importReport) rows() (rows [][]string) {
	for _, id := range r.Added {
		rows = append(rows, []string{"added: " + shadow.Quote(id)})
	}
	for _, id := range r.Overwritten {
		rows = append(rows, []string{"overwritten: " + shadow.Quote(id)})
	}
	for _, remark := range r.Skipped {
		rows = append(rows, []string{"skipped: " + remark.String()})
	}
	total := fmt.Sprintf("%d added, %d unchanged, %d overwritten, %d skipped", len(r.Added), len(r.Unchanged), len(r.Overwritten), len(r.Skipped))
	if r.DryRun {
		total += " (dry run: nothing was written)"
	}
	return append(rows, []string{total})
}

func importFile(c *cli.Context) (err error) {
	o := manage.ImportOptions{Overwrite: c.Bool("overwrite"), DryRun: c.Bool("dry-run")}
	if o.Cost, err = costOf(c); err != nil {
		return err
	}
	if o.Scopes, err = scopesOf(c); err != nil {
		return refusal{err}
	}
	if term.IsTerminal(syscall.Stderr) {
		o.Progress = showProgress
	}
	source, err := sourceOf(c)
	if err != nil {
		return err
	}
	if len(source.Unsupported) > 0 && !c.Bool("skip-unsupported") {
		listRemarks(c, source.Unsupported)
		return hinted{
			refusal{errors.New(nothingImported + count(len(source.Unsupported), "account") + " cannot be verified")},
			"--skip-unsupported imports the others",
		}
	}

	var result manage.ImportResult
	run := func(ctx context.Context, m *manage.Manager) (_ manage.Result, err error) {
		result, err = m.Import(ctx, source.Accounts, o)
		return result.Result, explainImport(c, err)
	}
	if !o.DryRun {
		return editStore(c, run, func(manage.Result) error { return printImport(c, source, result) })
	}
	backend, err := openBackend(c)
	if err == nil {
		defer closeBackend(backend)
		_, err = run(c.Context, manage.New(backend))
	}
	if err != nil {
		return explainEdit(err)
	}
	return printImport(c, source, result)
}

func printImport(c *cli.Context, source *importfile.Source, result manage.ImportResult) error {
	r := importReport{
		DryRun: c.Bool("dry-run"), Added: result.Added, Unchanged: result.Unchanged, Overwritten: result.Overwritten,
		Skipped:  slices.Concat(source.Unsupported, source.Repeated),
		Warnings: slices.Concat(source.Unlisted, result.Warnings),
	}
	slices.SortStableFunc(r.Skipped, func(a, b manage.Remark) int { return a.Line - b.Line })
	for _, remark := range r.Warnings {
		warn(remark.String())
	}
	if len(source.Accounts)+len(r.Skipped) == 0 {
		warn(inputName(c.Args().First()) + " holds no accounts") // as when the command before a pipe has failed
	}
	return printReport(c, r)
}

// explainImport adds advice to an error about entries that conflict with an import.
func explainImport(c *cli.Context, err error) error {
	conflicts, found := errors.AsType[*manage.ConflictError](err)
	switch {
	case errors.Is(err, shadow.ErrProxmox):
		return hinted{
			fmt.Errorf("%sthe store, %s, is Proxmox Backup Server's own file, and tokend never writes to that", nothingImported, c.String("file")),
			"name a new store with --file or TOKEND_FILE",
		}
	case !found:
		return err
	}
	listRemarks(c, slices.Concat(conflicts.OtherSecret, conflicts.Locked))
	err = fmt.Errorf("%s%w", nothingImported, conflicts)
	if len(conflicts.Locked) > 0 {
		return hinted{err, "fix a locked entry with `tokend edit`, or remove it with `tokend delete`"}
	}
	return hinted{err, "--overwrite replaces those secrets, even where they have been rotated since"}
}

func listRemarks(c *cli.Context, remarks []manage.Remark) {
	for _, remark := range remarks {
		fmt.Fprintln(os.Stderr, "tokend:", printable(inputName(c.Args().First())+": "+remark.String()))
	}
}

// showProgress draws a bar, which goes away after its last step.
func showProgress(task string, steps int) (stepDone func()) {
	bar := progressbar.NewOptions(steps,
		progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetDescription(task),
		progressbar.OptionSetWidth(20),
		progressbar.OptionShowCount(),
		progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish(),
	)
	return func() { _ = bar.Add(1) } // a terminal that has gone is no reason to stop
}
