package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func showVerb() *cli.Command {
	return &cli.Command{
		Name:        "show",
		Usage:       "describe one token",
		ArgsUsage:   "ID",
		Description: "Gives the last use of each earlier secret too, which tells when a rotation is\nsafe to finish. It never shows a hash.",
		UsageText:   "tokend show ci",
		Flags:       []cli.Flag{findBySecretFlag(), stateDirFlag(), jsonFlag()},
		Action:      show,
	}
}

func show(c *cli.Context) error {
	reduceGC()
	secret, err := secretToFind(c)
	if err != nil {
		return err
	}
	snapshot, err := readStore(c)
	if err != nil {
		return err
	}
	e := snapshot.ByID(c.Args().First())
	if secret != nil {
		found, err := manage.Find(snapshot, secret)
		if err != nil {
			return explainSearch(secret, err)
		}
		e = found[0]
		for _, other := range found[1:] {
			warn(shadow.Quote(other.ID()) + " lists this token too")
		}
	}
	if e == nil {
		return explainStore(shadow.NoSuchID(c.Args().First()))
	}
	if snapshot.Proxmox() {
		warn(proxmoxCaveat)
	}
	readOne := func(stateDir string) (*api.LastUse, error) { return api.ReadLastUseOf(stateDir, e.ID()) }
	history, _ := readHistory(c, readOne) // the report says "unknown"
	return printReport(c, tokenReport(api.DescribeToken(e, history, time.Now())))
}

func stateDirFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "state-dir", Usage: "the `DIR` in which the daemon keeps last use",
		Value: defaultStateDir, EnvVars: []string{"TOKEND_STATE_DIR"}, TakesFile: true,
	}
}

// readHistory returns an empty history along with any error.
func readHistory(c *cli.Context, read func(stateDir string) (*api.LastUse, error)) (*api.LastUse, error) {
	if c.String("state-dir") == "" {
		return new(api.LastUse), errors.New("no state directory is named")
	}
	history, err := read(c.String("state-dir"))
	if err == nil && !samePath(history.File, c.String("file")) {
		err = fmt.Errorf("the state in %s is about %s", c.String("state-dir"), history.File)
	}
	if err != nil {
		return new(api.LastUse), err
	}
	return history, nil
}

type tokenReport api.Token

func (r tokenReport) rows() [][]string {
	rows := [][]string{{"id", r.ID}, {"state", r.State}}
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{name, value})
		}
	}
	add("fault", r.Fault)
	add("scopes", cmp.Or(strings.Join(r.Scopes, " "), "-"))
	add("scheme", r.Scheme)
	add("key", r.Key)
	add("comment", r.Comment)
	add("created", timeOr(r.Created, ""))
	add("expires", timeOr(r.Expires, "never"))
	add("rate", r.Rate)
	add("cidrs", strings.Join(r.CIDRs, " "))
	if i := r.Issues; i != nil {
		add("issues", fmt.Sprintf("prefix %s, max %d, scopes: %s", shadow.Quote(i.Prefix), i.Max, cmp.Or(strings.Join(i.Scopes, " "), "-")))
	}
	add("uses", r.usesOr(""))
	add("last used", r.lastUse(r.LastUsed))
	if r.TrackedSince != nil {
		add("tracked", "from "+timeOr(r.TrackedSince, "")+" to "+timeOr(r.TrackedUntil, "unknown"))
	}
	for _, p := range r.Previous {
		add("previous", fmt.Sprintf("%s, valid until %s, last used: %s",
			strings.TrimSpace(p.Scheme+" "+p.Key), timeOr(p.Until, "unknown"), r.lastUse(p.LastUsed)))
	}
	add("meta", string(r.Meta))
	return rows
}

func (r tokenReport) usesOr(unknown string) string {
	if r.Uses == nil {
		return unknown
	}
	return fmt.Sprint(*r.Uses)
}

// lastUse never says "never": a token may have been used before tracking began.
func (r tokenReport) lastUse(last *time.Time) string {
	if r.TrackedSince == nil {
		return timeOr(last, "unknown")
	}
	return timeOr(last, "not seen")
}

func timeOr(t *time.Time, absent string) string {
	if t == nil {
		return absent
	}
	return formatTime(*t)
}
