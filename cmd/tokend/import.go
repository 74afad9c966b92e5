package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/tokend/tokend/cmd/tokend/internal/display"
	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

const nothingImported = "nothing was imported: "

func importVerb() *cli.Command {
	return &cli.Command{
		Name:      "import",
		Usage:     "bring another system's secrets over",
		ArgsUsage: "FILE",
		Description: "Imports every account or, if one is refused, none. It skips a secret that was\n" +
			"revoked, and never gives an existing token more rights. FILE is - for stdin.\n" +
			"moving-in.md describes each format, and the columns of a CSV file.",
		UsageText: "tokend import keys.csv --from csv\n" +
			"tokend import .htpasswd --from htpasswd --scope registry\n" +
			"tokend import /etc/proxmox-backup/token.shadow --from proxmox --dry-run\n" +
			"tokend import - --from pgbouncer --skip-unsupported < userlist.txt",
		Flags: append([]cli.Flag{
			textFlag("from", "the file's `FORMAT`: proxmox, htpasswd, pgbouncer, kafka, csv or dovecot"),
			textFlag("user-cfg", "Proxmox's user.cfg, at `PATH`, if it is not next to FILE"),
			scopeFlag("a `SCOPE` for the ids that are added"),
			dryRunFlag(),
			switchFlag("skip-unsupported", "leave out the accounts that tokend cannot verify"),
			switchFlag("overwrite", "replace the secrets of ids that exist, and end their earlier ones"),
			reviveFlag(),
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
	Tightened   []string        `json:"tightened,omitempty"`
	Skipped     []manage.Remark `json:"skipped"`
	Warnings    []manage.Remark `json:"warnings"`
}

func (r importReport) rows() (rows [][]string) {
	for _, id := range r.Added {
		rows = append(rows, []string{"added: " + secret.Quote(id)})
	}
	for _, id := range r.Overwritten {
		rows = append(rows, []string{"overwritten: " + secret.Quote(id)})
	}
	for _, id := range r.Tightened {
		rows = append(rows, []string{"tightened: " + secret.Quote(id)})
	}
	for _, remark := range r.Skipped {
		rows = append(rows, []string{"skipped: " + remark.String()})
	}
	total := fmt.Sprintf("%d added, %d unchanged, %d overwritten, %d skipped",
		len(r.Added), len(r.Unchanged), len(r.Overwritten), len(r.Skipped))
	if len(r.Tightened) > 0 {
		total += fmt.Sprintf(", %d tightened", len(r.Tightened))
	}
	return append(rows, []string{total + dryRunNote(r.DryRun)})
}

func importFile(c *cli.Context) (err error) {
	o := manage.ImportOptions{Overwrite: c.Bool("overwrite"), Revive: c.Bool("revive"), DryRun: c.Bool("dry-run")}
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

	if err := checkShutOut(c, source); err != nil {
		return err
	}

	var result manage.ImportResult
	run := func(ctx context.Context, m *manage.Manager) (_ manage.Result, err error) {
		result, err = m.Import(ctx, source.Accounts, o)
		return result.Result, explainImport(c, err)
	}
	return editOrRehearse(c, run, func() error { return printImport(c, source, result) })
}

// checkShutOut refuses to skip a line that ends an account which still works in the store.
func checkShutOut(c *cli.Context, source *importfile.Source) error {
	if len(source.ShutOut) == 0 {
		return nil
	}
	store, _ := readBackend(c) // the import itself reports a bad one
	if store == nil {
		return nil
	}
	var live []manage.Remark
	for _, a := range source.ShutOut {
		if e := store.ByID(a.ID); e != nil && !e.Disabled() && !e.Expired(time.Now()) {
			live = append(live, manage.Remark{Line: a.Line, ID: a.ID, Reason: "it is shut out here, but not in the store"})
		}
	}
	if len(live) == 0 {
		return nil
	}
	listRemarks(c, live)
	return hinted{
		refusal{errors.New(nothingImported + "skipping would leave " + count(len(live), "account") + " working")},
		"`tokend disable` them or, if they are to go on working, remove their lines",
	}
}

func printImport(c *cli.Context, source *importfile.Source, result manage.ImportResult) error {
	r := importReport{
		DryRun: c.Bool("dry-run"), Added: result.Added, Unchanged: result.Unchanged, Overwritten: result.Overwritten,
		Tightened: result.Tightened, Skipped: slices.Concat(source.Unsupported, source.Repeated, result.Skipped),
		Warnings: slices.Concat(source.Warnings, result.Warnings),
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
			fmt.Errorf("%sthe store, %s, is Proxmox Backup Server's own file, and tokend never writes to that",
				nothingImported, c.String("file")),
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
		fmt.Fprintln(os.Stderr, "tokend:", display.Printable(inputName(c.Args().First())+": "+remark.String()))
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

const stdinPath = "-"

// sourceOf reads the file that import was given.
func sourceOf(c *cli.Context) (*importfile.Source, error) {
	var parse func([]byte) (*importfile.Source, error)
	switch c.String("from") {
	case "proxmox":
		return proxmoxSource(c)
	case "htpasswd":
		parse = importfile.Htpasswd
	case "pgbouncer":
		parse = importfile.PgBouncer
	case "kafka":
		parse = importfile.Kafka
	case "dovecot":
		parse = importfile.Dovecot
	case "csv":
		parse = importfile.CSV
	default:
		return nil, misused(c.Command,
			errors.New("import needs --from proxmox, htpasswd, pgbouncer, kafka or csv, or --from dovecot"))
	}
	if c.IsSet("user-cfg") {
		return nil, misused(c.Command, errors.New("--user-cfg goes only with --from proxmox"))
	}
	data, err := readInput(c.Args().First())
	if err != nil {
		return nil, err
	}
	source, err := parse(data)
	return source, malformed(c.Args().First(), err)
}

func proxmoxSource(c *cli.Context) (*importfile.Source, error) {
	path, cfgPath := c.Args().First(), c.String("user-cfg")
	useDefaultCfg := cfgPath == ""
	switch {
	case path == stdinPath && cfgPath == stdinPath:
		return nil, misused(c.Command, errors.New("FILE and --user-cfg cannot both be stdin"))
	case path == stdinPath && useDefaultCfg:
		return nil, missingUserCfg(path)
	case useDefaultCfg:
		cfgPath = filepath.Join(filepath.Dir(path), "user.cfg")
	}
	data, err := readInput(path)
	if err != nil {
		return nil, err
	}
	cfgData, err := readInput(cfgPath)
	if useDefaultCfg && errors.Is(err, fs.ErrNotExist) {
		return nil, missingUserCfg(path)
	} else if err != nil {
		return nil, err
	}
	cfg, err := importfile.ParseUserCfg(cfgData)
	if err != nil {
		return nil, malformed(cfgPath, err)
	}
	source, err := importfile.Proxmox(data, cfg)
	if err != nil || !cfg.Empty() {
		return source, malformed(path, err)
	}
	// As when the command that was to fetch it has failed.
	problem := inputName(cfgPath) + " lists no user and no token, so every token counts as disabled"
	store, _ := shadow.Read(c.String("file")) // the import itself reports a bad one
	isStored := func(a manage.Account) bool { return store.ByID(a.ID) != nil }
	if store != nil && slices.ContainsFunc(source.Accounts, isStored) {
		return nil, hinted{refusal{errors.New(problem)},
			"that would disable the imported tokens in the store; fetch user.cfg again"}
	}
	warn(problem)
	return source, nil
}

func missingUserCfg(path string) error {
	return hinted{
		refusal{fmt.Errorf("there is no user.cfg beside %s, "+
			"and without it disabled and expired tokens would work again", inputName(path))},
		"name Proxmox Backup Server's user.cfg with --user-cfg",
	}
}

// readInput takes any kind of file, so that plaintext can come through a pipe
// and never touch the disk.
func readInput(path string) (data []byte, err error) {
	f := os.Stdin
	if path != stdinPath {
		if f, err = os.Open(path); err != nil {
			return nil, err
		}
		defer f.Close()
	}
	if data, err = importfile.ReadAll(f); errors.Is(err, importfile.ErrTooLarge) {
		return nil, malformed(path, err)
	}
	return data, err
}

// malformed names the file that a reader has refused, and passes nil on.
func malformed(path string, err error) error {
	if err == nil {
		return nil
	}
	return refusal{fmt.Errorf("%s: %w", inputName(path), err)}
}

func inputName(path string) string {
	if path == stdinPath {
		return "stdin"
	}
	return path
}
