package usage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/shadow/secret"
	"github.com/tokend/tokend/verifycache"
)

// fleetWait is how long a reader waits for etcd.
const fleetWait = 3 * time.Second

// A fleetView is what a fleet adds to a reader's answer.
type fleetView struct {
	counts []fleet.Count

	// whole says that the host is in the fleet, so that counts has its own as well.
	// The other fields are set only then.
	whole      bool
	asOf       time.Time
	pauses     []pause
	unreported []string // the hosts whose counts are missing or late
}

// activity returns an Activity of the whole fleet, as yet without its counts.
func (v fleetView) activity() *Activity {
	return &Activity{
		Saved: v.asOf, Fleet: true, Unreported: v.unreported, pauses: v.pauses,
		spent: make(map[verifycache.Account]int64),
	}
}

// readFleet returns the fleet's counts of a month, or with "" those of no month, for
// at least the ids from first to last. After the host has left, they are what the other
// hosts had counted by then. The view is empty if there has been no fleet.
func (r Reader) readFleet(month, first, last string) (v fleetView, err error) {
	if r.Fleet == nil {
		return v, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), fleetWait)
	defer cancel()
	only := ""
	if first == last {
		only = first
	}
	copied, err := r.Fleet.Usage(ctx, month, only)
	if err != nil || copied == nil {
		return v, err
	}
	progress, progressErr := copied.Progress()
	if v.counts, err = copied.Counts(month); err != nil || progressErr != nil {
		return v, errors.Join(err, progressErr)
	}
	v.counts = slices.DeleteFunc(v.counts, func(c fleet.Count) bool { return c.ID < first || c.ID > last })
	if v.whole = copied.Hosts != nil; v.whole {
		v.cover(copied.Hosts, progress)
		return v, nil
	}

	err = r.read(func(tx *transaction, _ time.Time) error {
		latest := latestReport(tx)
		p, found := progress[latest.Reporter]
		if !found {
			return nil
		}
		var unsent []fleet.Count
		if latest.Number > p.Number && latest.Month == month {
			unsent = slices.DeleteFunc(latest.Counts, func(c fleet.Count) bool { return c.Gone })
		}
		var own []fleet.Count
		for c := range readReported(tx, month, first, last) {
			c.Requests, c.Cost, c.Refused = -c.Requests, -c.Cost, -c.Refused
			own = append(own, c)
		}
		v.counts = fleet.Sum(own, v.counts, unsent)
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = nil // this host has counted nothing
	}
	// A count is negative if etcd had lost what this host told it.
	v.counts = slices.DeleteFunc(v.counts, func(c fleet.Count) bool { return min(c.Requests, c.Cost, c.Refused) < 0 })
	return v, err
}

// cover finds the time that the reports of all hosts cover.
func (v *fleetView) cover(hosts []string, progress map[string]fleet.Progress) {
	latest := make(map[string]fleet.Coverage) // a host has had several reporters if it lost its database
	for _, p := range progress {
		if p.Coverage.Until.After(latest[p.Host].Until) {
			latest[p.Host] = p.Coverage
		}
	}
	for _, host := range hosts {
		coverage, found := latest[host]
		if time.Since(coverage.Until) > lateReport {
			v.unreported = append(v.unreported, secret.RedactStored(host))
		}
		if found && (v.asOf.IsZero() || coverage.Until.Before(v.asOf)) {
			v.asOf = coverage.Until
		}
		for _, p := range coverage.Pauses {
			v.pauses = append(v.pauses, pause{p[0], p[1]})
		}
	}
	slices.SortFunc(v.pauses, func(a, b pause) int { return a.To.Compare(b.To) })
}

// lastUsePart tells a token's row from that of an earlier token with its id.
func lastUsePart(created time.Time) string { return fmt.Sprint(max(created.Unix(), 0)) }

// add returns the use with what the fleet has counted.
func (u Use) add(c fleet.Count) Use {
	sum := u.count()
	sum.Add(c)
	return Use{
		Since: timeOf(sum.First), Last: timeOf(sum.Last), Uses: uint64(sum.Requests),
		Address: sum.Note, earlier: sum.Secrets,
	}
}

// count returns the use as the fleet keeps it, without an id.
func (u Use) count() (c fleet.Count) {
	c.Add(fleet.Count{Requests: int64(u.Uses), Last: max(u.Last.Unix(), 0), Note: u.Address, Secrets: u.earlier})
	if u.key != nil {
		c.Add(fleet.Count{Note: u.Address, Secrets: map[string]int64{*u.key: c.Last}})
	}
	c.First = max(u.Since.Add(time.Second-1).Unix(), 0) // rounded up, to claim no more than was seen
	return c
}
