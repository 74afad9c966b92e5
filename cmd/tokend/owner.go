package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func ownerSetVerb() *cli.Command {
	return &cli.Command{
		Name:      "owner set",
		Usage:     "make or change an owner: a customer, team or user that holds tokens",
		ArgsUsage: "ID",
		Description: "An owner has no secret. Its limits hold for all of its tokens together, on top of\n" +
			"their own. What is not given stays, and a second run prints \"unchanged\".",
		UsageText: "tokend owner set acme --quota 1000/month --meta '{\"plan\": \"free\"}'",
		Flags: append(ownerFlags(),
			textFlag("expires", "`WHEN` its tokens end: a date, an RFC 3339 time or never"),
			jsonFlag()),
		Action: setOwner,
	}
}

func setOwner(c *cli.Context) error {
	fields, err := fieldsOf(c)
	if err != nil {
		return err
	}
	id := c.Args().First()
	return editStore(c,
		func(ctx context.Context, m *manage.Manager) (manage.Result, error) {
			return m.SetOwner(ctx, id, fields)
		},
		func(r manage.Result) error {
			if len(r.Changed) > 0 {
				warnIfInactive(r.Entry)
			}
			return printReport(c, setReport{ID: id, Changed: len(r.Changed) > 0})
		})
}

func ownerListVerb() *cli.Command {
	return &cli.Command{
		Name:      "owner list",
		Usage:     "list the owners",
		UsageText: "tokend owner list",
		Flags:     []cli.Flag{prefixFlag(), stateDirFlag(), localFlag(), jsonFlag()},
		Action:    listOwners,
	}
}

func listOwners(c *cli.Context) error {
	snapshot, err := readStore(c)
	if err != nil {
		return err
	}
	// If this fails, the report says "unknown".
	activity, _ := useOf(c, c.String("prefix"), c.String("prefix")+usage.AfterAll)
	d := admin.Describer{ByID: snapshot.ByID, Activity: activity, Now: time.Now()}
	var owners ownersReport
	for e := range snapshot.Owners(c.String("prefix")) {
		if !strings.HasPrefix(e.ID(), c.String("prefix")) {
			break
		}
		owners = append(owners, d.Owner(e))
	}
	return printReport(c, owners)
}

type ownersReport []admin.Owner

func (r ownersReport) rows() [][]string {
	rows := [][]string{{"ID", "STATE", "RATE", "QUOTA", "SPENT", "EXPIRES", "COMMENT"}}
	for _, o := range r {
		spent := "-"
		if o.QuotaSpent != nil {
			spent = fmt.Sprint(*o.QuotaSpent)
		} else if o.Quota != "" {
			spent = "unknown"
		}
		rows = append(rows, []string{
			o.ID, o.State, cmp.Or(o.Rate, "-"), cmp.Or(o.Quota, "-"), spent, timeOr(o.Expires, "never"), o.Comment,
		})
	}
	return rows
}

func isOwner(e *shadow.Entry) bool { return e != nil && e.Kind() == shadow.KindOwner }
