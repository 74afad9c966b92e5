package usage

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	// batchSize is the most rows in one transaction, so that a grant never waits long for its turn.
	batchSize = 4096

	keptMonths = 25
	// keptQuotas is how long an account is kept after its period, in case the clock is set back.
	keptQuotas = 7 * 24 * time.Hour
	maxPauses  = 1000
)

// A saver is what a tracker needs only for saving.
type saver struct {
	verifier *verifycache.Verifier
	matched  bool      // the table of tokens has been matched with the store
	unsaved  *interval // one that has ended, and could not be saved whole
	lastTick time.Time
	pruned   time.Time
}

// open opens the database and takes over from the daemon that had it before.
func (t *Tracker) open() (*writer, error) {
	w, err := openWriter(t.dir)
	if err != nil {
		return nil, err
	}
	released, releasedErr := readReleased(t.dir)
	err = w.write(func(tx *transaction) error {
		var file string
		var saved int64
		tx.row("SELECT file, saved_ns FROM state", nil, &file, &saved)
		// One that is no newer was merged by a daemon that then could not remove it.
		if released != nil && released.Saved.UnixNano() > saved {
			mergeReleased(tx, released)
			file, saved = released.file, released.Saved.UnixNano()
		}
		if path := t.store.Status().Path; saved != 0 && !lockfile.SamePath(file, path) {
			t.log.Warn("last use starts afresh", "cause", "the state is about "+file)
			tx.exec("DELETE FROM tokens")
		}
		if saved != 0 {
			addPause(tx, pause{time.Unix(0, saved), t.started})
		}
		tx.exec("UPDATE state SET file = ?, saved_ns = ?", t.store.Status().Path, t.started.UnixNano())
		// What a daemon held when it crashed may have been spent.
		tx.exec("UPDATE quotas SET spent = granted WHERE spent < granted")
		return nil
	})
	if err != nil {
		w.close()
		return nil, err
	}
	if releasedErr != nil {
		t.log.Warn("last use starts afresh", "cause", releasedErr.Error())
	}
	if path := filepath.Join(t.dir, releasedFileName); released != nil || releasedErr != nil {
		os.Remove(path)
		os.Remove(path + ".lock")
	}
	return w, nil
}

func addPause(tx *transaction, p pause) {
	if !p.To.After(p.From) {
		return
	}
	tx.exec("INSERT INTO pauses VALUES (?, ?)", p.From.UnixNano(), p.To.UnixNano())
	// Joining the two oldest can only make the activity claim less.
	var from int64
	const dropOldest = "DELETE FROM pauses WHERE rowid <= (SELECT max(rowid) FROM pauses) - ? RETURNING from_ns"
	if tx.row(dropOldest, []any{maxPauses}, &from) {
		tx.exec("UPDATE pauses SET from_ns = min(from_ns, ?) WHERE rowid = (SELECT min(rowid) FROM pauses)", from)
	}
}

// save saves what has happened so far, and returns the number of counts in it. What
// cannot be saved is kept for the next call.
func (t *Tracker) save() (rows int) {
	now := t.now().Round(0) // the wall clock alone, which goes on while the machine sleeps
	if now.Sub(t.lastTick) > overdue {
		t.mu.Lock()
		t.recent.pauses = append(t.recent.pauses, pause{t.lastTick, now})
		t.mu.Unlock()
	}
	t.lastTick = now

	// A store that has been bad from the start does not show which tokens are gone.
	if status := t.store.Status(); !t.matched && !status.LoadedAt.IsZero() {
		t.matched = t.match(status.LastGood, now) == nil
	}
	if t.unsaved != nil && t.saveInterval() != nil {
		return 0
	}
	t.mu.Lock()
	ended := t.recent
	t.recent = newInterval()
	t.mu.Unlock()
	ended.end, ended.order, ended.spending = now, ended.counts.sorted(), t.verifier.TakeSpending()

	if t.unsaved = ended; t.saveInterval() == nil && now.Sub(t.pruned).Abs() >= time.Hour {
		t.pruned = now
		_ = t.write(func(tx *transaction) error { return prune(tx, now) }) // it is logged, and can wait an hour
	}
	return int(ended.counts.len)
}

// saveInterval writes t.unsaved, and goes on where an earlier call failed.
func (t *Tracker) saveInterval() error {
	for v := t.unsaved; t.unsaved != nil; {
		changes := min(len(v.changes), batchSize)
		counts := min(len(v.order), batchSize-changes)
		spending := min(len(v.spending), batchSize-changes-counts)
		last := changes+counts+spending < batchSize
		err := t.write(func(tx *transaction) error {
			for _, c := range v.changes[:changes] {
				saveChange(tx, c)
			}
			for _, i := range v.order[:counts] {
				c := v.counts.at(i)
				if saveUsage(tx, c); c.requests > 0 && i >= v.ended[c.token.ID()] {
					saveLastUse(tx, c, v.end)
				}
			}
			for _, h := range v.spending[:spending] {
				saveSpent(tx, h)
			}
			if last {
				for _, p := range v.pauses {
					addPause(tx, p)
				}
				tx.exec("UPDATE state SET saved_ns = ?", v.end.UnixNano())
			}
			return nil
		})
		if err != nil {
			return err
		}
		if changes+counts+spending > 0 {
			t.saves.Add(1)
		}
		if v.changes, v.order, v.spending = v.changes[changes:], v.order[counts:], v.spending[spending:]; last {
			t.unsaved = nil
		}
	}
	return nil
}

func saveChange(tx *transaction, c change) {
	if c.since == 0 {
		tx.exec("DELETE FROM tokens WHERE id = ?", c.id)
	} else {
		tx.exec("REPLACE INTO tokens (id, since_ns) VALUES (?, ?)", c.id, c.since)
	}
}

func saveUsage(tx *transaction, c *count) {
	tx.exec(`INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
		requests = requests + excluded.requests, cost = cost + excluded.cost, refused = refused + excluded.refused,
		scopes = excluded.scopes`,
		c.time().Format(monthLayout), c.token.ID(), c.token.Owner(),
		int64(c.requests), c.cost, int64(c.refused), c.token.Scopes())
}

func saveLastUse(tx *transaction, c *count, now time.Time) {
	id := c.token.ID()
	update := func() bool {
		return tx.exec(`UPDATE tokens SET uses = uses + ?, last = ?, key = ?3, address = iif(?4 = '', address, ?4)
			WHERE id = ? AND ifnull(key, ?3) = ?3`, int64(c.requests), int64(c.last), c.key, c.addressText(), id)
	}
	var key, text string
	var last int64
	if update() || !tx.row("SELECT key, last, earlier FROM tokens WHERE id = ?", []any{id}, &key, &last, &text) {
		return
	}
	// Another secret was accepted last. Its time joins the earlier ones, and those of ended secrets go.
	earlier := parseSecrets(text)
	earlier[key] = last
	maps.DeleteFunc(earlier, func(key string, _ int64) bool {
		_, live := c.token.Credential(key, now)
		return !live || key == c.key
	})
	tx.exec("UPDATE tokens SET key = NULL, earlier = ? WHERE id = ?", formatSecrets(earlier), id)
	update()
}

// parseSecrets reads the column "earlier". What cannot be read is not known.
func parseSecrets(text string) map[string]int64 {
	var secrets map[string]int64
	if text == "" || json.Unmarshal([]byte(text), &secrets) != nil || secrets == nil {
		return make(map[string]int64)
	}
	return secrets
}

func formatSecrets(secrets map[string]int64) string {
	if len(secrets) == 0 {
		return ""
	}
	text, _ := json.Marshal(secrets) // a KEY is ASCII
	return string(text)
}

// match gives the table of tokens the ids of the store, which may have been edited while no daemon ran.
func (t *Tracker) match(snapshot *shadow.Snapshot, now time.Time) error {
	var batch []*shadow.Entry
	after := ""
	matchUpTo := func(last string) error {
		defer func() { batch, after = batch[:0], last }()
		return t.write(func(tx *transaction) error {
			type row struct{ since, last int64 }
			rows, id, r := make(map[string]row), "", row{}
			const query = "SELECT id, since_ns, last FROM tokens WHERE id > ? AND id <= ?"
			for range tx.rows(query, []any{after, last}, &id, &r.since, &r.last) {
				rows[id] = r
			}
			for _, e := range batch {
				r, found := rows[e.ID()]
				if delete(rows, e.ID()); !found {
					saveChange(tx, change{e.ID(), t.started.UnixNano()})
				} else if r.last == 0 {
					continue
				} else if created := e.Token().Created; created.Unix() > r.last && !created.After(now) {
					saveChange(tx, change{e.ID(), max(created.UnixNano(), r.since)}) // the use was an earlier token's
				}
			}
			for _, id := range slices.Sorted(maps.Keys(rows)) {
				saveChange(tx, change{id: id})
			}
			return nil
		})
	}
	for e := range snapshot.All() {
		if shadow.CheckID(e.ID()) != nil {
			continue
		}
		if batch = append(batch, e); len(batch) == batchSize {
			if err := matchUpTo(e.ID()); err != nil {
				return err
			}
		}
	}
	return matchUpTo(AfterAll)
}

// prune deletes old months and accounts. It waits a week after a long pause,
// which may be a clock that was set years ahead by mistake.
func prune(tx *transaction, now time.Time) error {
	const longPause = "SELECT 1 FROM pauses WHERE to_ns > ? AND to_ns - from_ns > ?"
	if tx.row(longPause, []any{now.Add(-keptQuotas).UnixNano(), int64(24 * time.Hour)}, new(int)) {
		return nil
	}
	month, _ := shadow.Month.Bounds(now)
	oldest := month.AddDate(0, -keptMonths, 0).Format(monthLayout)
	tx.exec("DELETE FROM usage WHERE month < ?", oldest)
	tx.exec("DELETE FROM reported WHERE month > '' AND month < ?", oldest)
	for _, period := range []shadow.Period{shadow.Hour, shadow.Day, shadow.Month} {
		start, _ := period.Bounds(now.Add(-keptQuotas))
		tx.exec("DELETE FROM quotas WHERE period = ? AND start < ?", string(period), start.Unix())
	}
	return nil
}
