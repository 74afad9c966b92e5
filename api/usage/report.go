package usage

import (
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/verifycache"
)

const (
	// A host reports as often as minReportPause while it has little to say, and once a
	// minute at most otherwise. It reports each reportHeartbeat in any case.
	minReportPause  = 5 * time.Second
	reportHeartbeat = 10 * time.Minute
	// lateReport is the time without a report after which a host is named.
	lateReport = reportHeartbeat + 5*time.Minute

	reportedPauses = 32
)

// A reporter adds what the database has counted to the fleet's counts, exactly once.
//
// The table "reported" has what the fleet has been told, so a report is the difference
// from it. Each report is on disk, under the next number, before it is sent. It is sent
// until the fleet has that number, and the fleet takes each number once.
type reporter struct {
	*Tracker
	name   string
	number uint64

	notBefore time.Time // of the next report, by the fleet's budget
	until     time.Time // up to which this process has reported; zero before its first pass
	saves     uint64    // the tracker's, at that time
}

// reportUntil reports whenever the host is in a fleet, until ctx ends.
func (r *reporter) reportUntil(ctx context.Context) {
	failure := ""
	for pause := time.Duration(0); sleep(ctx, pause); {
		rows, err := r.pass(ctx, true)
		if pause = min(minReportPause+time.Duration(rows)*time.Millisecond, time.Minute); err == nil {
			failure = ""
		} else if ctx.Err() == nil && failure != err.Error() {
			failure = err.Error()
			r.log.Warn("cannot report usage to the fleet; it is kept for later", "error", failure)
		}
	}
}

// pass reports all that is saved, and returns the number of rows. The last one is not paced.
func (r *reporter) pass(ctx context.Context, paced bool) (rows int, err error) {
	status := r.store.Status()
	if !r.inFleet() || status.LoadedAt.IsZero() {
		return 0, nil
	}
	fleetHas, err := r.resume(ctx)
	if err != nil {
		return 0, err
	}
	saves := r.Tracker.saves.Load()
	idle := saves == r.saves && !r.until.IsZero()
	if idle && paced && r.now().Sub(r.until) < reportHeartbeat {
		return 0, nil
	}

	var coverage fleet.Coverage
	var months []string
	database := Reader{Dir: r.dir}
	err = database.read(func(tx *transaction, saved time.Time) error {
		coverage = fleet.Coverage{Until: saved, Pauses: latestPauses(tx)}
		if !idle {
			months = append(monthsBetween(tx, r.until.Add(-time.Hour), r.now()), "")
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	for _, month := range months {
		var counts, corrections []fleet.Count
		err := database.read(func(tx *transaction, _ time.Time) error {
			counts, corrections = unreported(tx, month, r.store.Status().LastGood, r.now())
			return nil
		})
		if err == nil && corrections != nil {
			err = r.write(func(tx *transaction) error { return markReported(tx, month, corrections) })
		}
		if err != nil {
			return rows, err
		}
		for batch := range fleet.Batches(counts) {
			if paced && !sleep(ctx, time.Until(r.notBefore)) {
				return rows, ctx.Err()
			}
			if fleetHas > r.number {
				// The database was put back from a backup. The fleet has had these counts, and later ones.
				err = r.write(func(tx *transaction) error { return markReported(tx, month, batch) })
			} else {
				err = r.send(ctx, fleet.Report{Month: month, Counts: batch})
			}
			if rows += len(batch); err != nil {
				return rows, err
			}
		}
	}
	r.number = max(r.number, fleetHas)
	if err := r.send(ctx, fleet.Report{Coverage: &coverage}); err != nil {
		return rows, err
	}
	r.until, r.saves = coverage.Until, saves
	return rows, nil
}

// resume sends the latest report again, and returns the number of the last that the fleet has.
func (r *reporter) resume(ctx context.Context) (fleetHas uint64, err error) {
	var latest fleet.Report
	err = r.write(func(tx *transaction) error {
		if latest = latestReport(tx); latest.Reporter == "" {
			latest.Reporter = rand.Text()
			return saveReport(tx, latest)
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	receipt, err := r.fleet.Report(ctx, latest)
	if r.name, r.number = latest.Reporter, latest.Number; err != nil || receipt.Number == r.number {
		return receipt.Number, err
	}
	if r.until = (time.Time{}); receipt.Number > r.number {
		return receipt.Number, nil
	}
	r.number = receipt.Number
	return r.number, r.write(func(tx *transaction) error {
		if r.number == 0 {
			tx.exec("DELETE FROM reported") // this is a new fleet, and it is told everything
		} else {
			r.log.Warn("the fleet has lost some of this host's usage; was etcd restored from a snapshot?")
		}
		return saveReport(tx, fleet.Report{Reporter: r.name, Number: r.number})
	})
}

// send saves a report under the next number, and then sends it.
func (r *reporter) send(ctx context.Context, report fleet.Report) error {
	report.Reporter, report.Number = r.name, r.number+1
	err := r.write(func(tx *transaction) error {
		if err := markReported(tx, report.Month, report.Counts); err != nil {
			return err
		}
		return saveReport(tx, report)
	})
	if err != nil {
		return err
	}
	r.number++
	receipt, err := r.fleet.Report(ctx, report)
	if r.notBefore = receipt.NotBefore; err == nil && receipt.Number != r.number {
		err = fmt.Errorf("the fleet is at report %d of this host, and not %d", receipt.Number, r.number)
	}
	return err
}

func latestReport(tx *transaction) (report fleet.Report) {
	var text string
	if tx.row("SELECT text FROM report", nil, &text); text != "" && json.Unmarshal([]byte(text), &report) != nil {
		tx.err = errDamaged
	}
	return report
}

func saveReport(tx *transaction, report fleet.Report) error {
	text, err := json.Marshal(report)
	tx.exec("REPLACE INTO report (rowid, text) VALUES (1, ?)", string(text))
	return err
}

func markReported(tx *transaction, month string, counts []fleet.Count) error {
	for _, c := range counts {
		if c.Gone {
			tx.exec("DELETE FROM reported WHERE month = ? AND id = ? AND part = ?", month, c.ID, c.Part)
			continue
		}
		tx.exec(`INSERT INTO reported VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
			requests = requests + excluded.requests, cost = cost + excluded.cost, refused = refused + excluded.refused`,
			month, c.ID, c.Part, c.Requests, c.Cost, c.Refused)
	}
	return nil
}

// monthsBetween returns the months that have usage. A later one is left by a clock that
// was ahead. The fleet would refuse it, and no other report could pass that one.
func monthsBetween(tx *transaction, from, to time.Time) (months []string) {
	const query = "SELECT month FROM usage WHERE month BETWEEN ? AND ? ORDER BY month LIMIT 1"
	month := from.UTC().Format(monthLayout)
	for tx.row(query, []any{month, to.UTC().Format(monthLayout)}, &month) {
		months, month = append(months, month), month+"+"
	}
	return months
}

// latestPauses returns the latest pauses. The first of them is made longer by
// all earlier ones, which can only make the fleet claim less.
func latestPauses(tx *transaction) (pauses [][2]time.Time) {
	var from, to int64
	for range tx.rows("SELECT from_ns, to_ns FROM pauses ORDER BY rowid DESC", nil, &from, &to) {
		if n := len(pauses); n == reportedPauses {
			pauses[n-1][0] = pauses[n-1][0].Add(time.Duration(from - to))
		} else {
			pauses = append(pauses, [2]time.Time{time.Unix(0, from).UTC(), time.Unix(0, to).UTC()})
		}
	}
	slices.Reverse(pauses)
	return pauses
}

func quotaPart(a verifycache.Account) string { return fmt.Sprint(a.Period, " ", a.Start) }

// tokenPart returns the lastUsePart of a token, or "" if the id has none.
func tokenPart(store *shadow.Snapshot, id string) (part string, created time.Time) {
	e := store.ByID(id)
	if e == nil || e.Kind() != shadow.KindToken {
		return "", time.Time{}
	}
	created = e.Token().Created
	return lastUsePart(created), created
}

// counted returns what this host has counted in a month. The empty month has each
// token's last use, and what is spent of each quota in the period that holds now.
func counted(tx *transaction, month string, store *shadow.Snapshot, now time.Time) iter.Seq[fleet.Count] {
	if month != "" {
		return readMonth(tx, month)
	}
	return func(yield func(fleet.Count) bool) {
		for id, use := range readUses(tx, "", AfterAll) {
			part, created := tokenPart(store, id)
			if part == "" || !use.Last.IsZero() && use.Last.Unix() < created.Unix() {
				continue // the token is gone, and its row will be at the next save
			}
			c := use.count()
			if c.ID, c.Part = id, part; !yield(c) {
				return
			}
		}
		for s := range readSpending(tx, "", AfterAll, now) {
			if !yield(fleet.Count{ID: s.ID, Part: quotaPart(s.Account), Cost: s.Earlier + s.Spent}) {
				return
			}
		}
	}
}

func readReported(tx *transaction, month, first, last string) iter.Seq[fleet.Count] {
	const query = "SELECT id, part, requests, cost, refused FROM reported WHERE month = ? AND id BETWEEN ? AND ?"
	return func(yield func(fleet.Count) bool) {
		var c fleet.Count
		tx.rows(query, []any{month, first, last}, &c.ID, &c.Part, &c.Requests, &c.Cost, &c.Refused)(func() bool {
			return yield(c)
		})
	}
}

// unreported returns what this host has counted in a month since it last told the fleet. If a
// token's uses have started afresh, a correction takes the old ones out of what was reported.
func unreported(tx *transaction, month string, store *shadow.Snapshot,
	now time.Time,
) (counts, corrections []fleet.Count) {
	type key struct{ id, part string }
	type totals struct{ requests, cost, refused int64 }
	reported := make(map[key]totals)
	for c := range readReported(tx, month, "", AfterAll) {
		reported[key{c.ID, c.Part}] = totals{c.Requests, c.Cost, c.Refused}
	}
	for c := range counted(tx, month, store, now) {
		t, found := reported[key{c.ID, c.Part}]
		delete(reported, key{c.ID, c.Part})
		if c.Requests < t.requests && month == "" {
			corrections, t.requests = append(corrections, fleet.Count{ID: c.ID, Part: c.Part, Requests: -t.requests}), 0
		}
		c.Requests, c.Cost = max(c.Requests-t.requests, 0), max(c.Cost-t.cost, 0)
		c.Refused = max(c.Refused-t.refused, 0)
		if !found || c.Requests+c.Cost+c.Refused > 0 {
			counts = append(counts, c)
		}
	}
	for k := range reported {
		if part, _ := tokenPart(store, k.id); month == "" && part != k.part {
			counts = append(counts, fleet.Count{ID: k.id, Part: k.part, Gone: true})
		}
	}
	return counts, corrections
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
