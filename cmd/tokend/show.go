package main

import (
	"errors"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

func showVerb() *cli.Command {
	return &cli.Command{
		Name:      "show",
		Usage:     "describe a token or an owner",
		ArgsUsage: "ID",
		Description: "Gives the last use of each earlier secret too, which tells when a rotation is\n" +
			"safe to finish. It never shows a hash.",
		UsageText: "tokend show ci",
		Flags:     []cli.Flag{findBySecretFlag(), stateDirFlag(), localFlag(), jsonFlag()},
		Action:    show,
	}
}

func show(c *cli.Context) error {
	reduceGC()
	token, err := secretToFind(c)
	if err != nil {
		return err
	}
	snapshot, err := readStore(c)
	if err != nil {
		return err
	}
	e := snapshot.ByID(c.Args().First())
	if token != nil {
		found, err := manage.Find(snapshot, token)
		if errors.Is(err, shadow.ErrNoSuchID) {
			return explainRevoked(c, "", token, err)
		} else if err != nil {
			return err
		}
		e = found[0]
		for _, other := range found[1:] {
			warn(secret.Quote(other.ID()) + " lists this token too")
		}
	}
	if e == nil {
		return explainRevoked(c, c.Args().First(), nil, shadow.NoSuchID(c.Args().First()))
	}
	if snapshot.Proxmox() {
		warn(proxmoxCaveat)
	}
	activity, _ := useOf(c, e.ID(), e.ID()) // the report says "unknown"
	d := admin.Describer{ByID: snapshot.ByID, Activity: activity, Now: time.Now()}
	creator := creator{createdBy(c, e)}
	if e.Kind() == shadow.KindOwner {
		return printReport(c, shownOwner{ownerReport(d.Owner(e)), creator})
	}
	return printReport(c, shownToken{tokenReport(d.Token(e)), creator})
}

type (
	creator struct {
		CreatedBy string `json:"created_by,omitzero"`
	}
	shownToken struct {
		tokenReport
		creator
	}
	shownOwner struct {
		ownerReport
		creator
	}
)

func (r shownToken) rows() [][]string { return r.addTo(r.tokenReport.rows()) }
func (r shownOwner) rows() [][]string { return r.addTo(r.ownerReport.rows()) }

func (r creator) addTo(rows [][]string) [][]string {
	if r.CreatedBy == "" {
		return rows
	}
	return append(rows, []string{"created by", r.CreatedBy})
}
