package main

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func listVerb() *cli.Command {
	return &cli.Command{
		Name:  "list",
		Usage: "list the tokens",
		Description: "Uses and last use are as the daemon last saved them, or as all hosts of a fleet have reported them.\n" +
			"--unused lists a token only if its use was tracked for that whole time.",
		UsageText: "tokend list\ntokend list --unused 90d\ntokend list --expiring 14d --json",
		Flags: []cli.Flag{
			prefixFlag(),
			textFlag("owner", "only the tokens of the owner with this `ID`"),
			textFlag("unused", "only tokens known to have gone unused for this `DURATION`"),
			textFlag("expiring", "only active tokens that expire within this `DURATION`"),
			stateDirFlag(), localFlag(), jsonFlag(),
		},
		Action: list,
	}
}

func prefixFlag() cli.Flag {
	return textFlag("prefix", "only ids that start with this `TEXT`")
}

func list(c *cli.Context) error {
	unused, err := durationOf(c, "unused")
	if err != nil {
		return err
	}
	expiring, err := durationOf(c, "expiring")
	if err != nil {
		return err
	}
	fields, err := fieldsOf(c) // of which list has only --owner
	if err != nil {
		return err
	}
	snapshot, err := readStore(c)
	if err != nil {
		return err
	}
	if fields.Owner != nil && !isOwner(snapshot.ByID(*fields.Owner)) {
		return explainEdit(&manage.InvalidError{Field: "owner", Err: manage.ErrNoSuchOwner})
	}
	if snapshot.Proxmox() {
		warn(proxmoxCaveat)
	}
	activity, activityErr := useOf(c, c.String("prefix"), c.String("prefix")+usage.AfterAll)

	var tokens listReport
	now, untracked := time.Now(), 0
	for e := range snapshot.From(c.String("prefix")) {
		if !strings.HasPrefix(e.ID(), c.String("prefix")) {
			break
		}
		if fields.Owner != nil && e.Owner() != *fields.Owner {
			continue
		}
		t := tokenReport(admin.Describer{ByID: snapshot.ByID, Activity: activity, Now: now}.Token(e))
		if c.IsSet("expiring") && (t.State != "active" || !endsBy(snapshot, e, now.Add(expiring))) {
			continue
		}
		if c.IsSet("unused") && (t.TrackedSince == nil || !activity.Unused(e.ID(), e.Token().Created, unused)) {
			if t.LastUsed == nil || t.LastUsed.Before(activity.Saved.Add(-unused)) {
				untracked++
			}
			continue
		}
		tokens = append(tokens, t)
	}
	if c.IsSet("unused") {
		explainUnused(activity, activityErr, untracked)
	}
	return printReport(c, tokens)
}

// endsBy reports whether a token or its owner has expired by then.
func endsBy(snapshot *shadow.Snapshot, e *shadow.Entry, then time.Time) bool {
	owner, _ := snapshot.OwnerOf(e)
	return e.Expired(then) || owner != nil && owner.Expired(then)
}

// explainUnused keeps a short list from being read as "the others are in use".
func explainUnused(activity *usage.Activity, err error, untracked int) {
	if err != nil {
		warn("last use is unknown, so no token is listed as unused: " + err.Error())
		return
	}
	where := "on this host"
	if activity.Fleet {
		where = "in the fleet"
	}
	fmt.Fprintln(os.Stderr, "Use "+where+", up to", formatTime(activity.Saved)+".")
	if untracked > 0 {
		warn(count(untracked, "token") + " left out: no use seen, but not tracked for that long")
	}
}

type listReport []tokenReport

func (r listReport) rows() [][]string {
	rows := [][]string{{"ID", "STATE", "SCOPES", "SCHEME", "EXPIRES", "LAST USED", "TRACKED SINCE", "USES", "COMMENT"}}
	for _, t := range r {
		rows = append(rows, []string{
			t.ID, t.State, cmp.Or(strings.Join(t.Scopes, ","), "-"), cmp.Or(t.Scheme, "-"),
			timeOr(t.Expires, "never"), t.lastUse(t.LastUsed), timeOr(t.TrackedSince, "-"), t.usesOr("-"), t.Comment,
		})
	}
	if slices.ContainsFunc(r, func(t tokenReport) bool { return t.Owner != "" }) {
		rows[0] = slices.Insert(rows[0], 1, "OWNER")
		for i, t := range r {
			rows[i+1] = slices.Insert(rows[i+1], 1, cmp.Or(t.Owner, "-"))
		}
	}
	return rows
}
