package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func showVerb() *cli.Command {
	return &cli.Command{
		Name:        "show",
		Usage:       "describe a token or an owner",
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
	d := admin.Describer{ByID: snapshot.ByID, History: history, Now: time.Now()}
	if e.Kind() == shadow.KindOwner {
		return printReport(c, ownerReport(d.Owner(e)))
	}
	return printReport(c, tokenReport(d.Token(e)))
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
	if err == nil && !lockfile.SamePath(history.File, c.String("file")) {
		err = fmt.Errorf("the state in %s is about %s", c.String("state-dir"), history.File)
	}
	if err != nil {
		return new(api.LastUse), err
	}
	return history, nil
}
