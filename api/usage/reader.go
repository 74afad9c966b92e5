package usage

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
	"github.com/tokend/tokend/verifycache"
)

// AfterAll sorts after every id, so the ids with a prefix are those from prefix to prefix+AfterAll.
const AfterAll = "\xff"

const monthLayout = "2006-01"

// A Reader reads what a daemon has saved. It never writes, and needs no daemon.
type Reader struct {
	Dir   string // the daemon's state directory
	Store string // the token.shadow that the state must be about, or "" for any
}

// read runs work on one state of the database.
func (r Reader) read(work func(tx *transaction, saved time.Time) error) error {
	if r.Dir == "" {
		return errors.New("no state directory is named")
	}
	path := filepath.Join(r.Dir, fileName)
	hasLog, err := checkFiles(path)
	if err != nil {
		return err
	}
	options := "mode=ro&readonly_shm=1"
	if !hasLog {
		options = "mode=ro&immutable=1" // no daemon has it open, and SQLite would try to make the log
	}
	db, err := connect(path, options)
	if err == nil {
		defer db.close()
		err = db.transact(func(tx *transaction) error {
			if err := checkSchema(tx); err != nil {
				return err
			}
			var file string
			var saved int64
			tx.row("SELECT file, saved_ns FROM state", nil, &file, &saved)
			if err := r.checkStore(file); err != nil {
				return err
			}
			return work(tx, time.Unix(0, saved).UTC())
		})
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// checkFiles takes care because root reads from a directory that the daemon's
// user owns, where a link could lead anywhere and a FIFO would never end.
func checkFiles(path string) (hasLog bool, err error) {
	for _, suffix := range []string{"", "-journal", "-shm", "-wal"} {
		info, err := os.Lstat(path + suffix)
		switch hasLog = err == nil; {
		case suffix != "" && errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return false, err
		case !info.Mode().IsRegular():
			return false, fmt.Errorf("%s is not a regular file", path+suffix)
		}
	}
	return hasLog, nil
}

func (r Reader) checkStore(file string) error {
	if r.Store != "" && !lockfile.SamePath(file, r.Store) {
		return fmt.Errorf("the state is about %q", file)
	}
	return nil
}

// A History is what a daemon has saved about some tokens and owners. It never
// claims more than was seen: it covers a token only from that token's Since
// until Saved, and not the pauses in between.
type History struct {
	Saved  time.Time
	Tokens map[string]Use

	file   string
	spent  map[verifycache.Account]int64 // in the periods that are under way; nil if that is unknown
	pauses []pause                       // oldest first
}

// A pause is a time in which nothing was tracked. The daemon was down, or ran
// without this state directory; there is no telling which.
type pause struct {
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
}

// A Use is the history of one token. The zero Use knows nothing.
type Use struct {
	Since   time.Time // when the tracking of this id began
	Last    time.Time // the last acceptance of any secret, even one that has since ended
	Uses    uint64    // the acceptances from Since on
	Address string    // the client's at the last acceptance that had one

	key     *string          // the KEY of the secret that was accepted last, if that is known
	earlier map[string]int64 // the last acceptance of other secrets, in Unix time
}

// Secret returns when the secret with that KEY was last accepted, or the zero
// time. The KEY of a secret that is not a generated token is "".
func (u Use) Secret(key string) time.Time {
	if u.key != nil && *u.key == key {
		return u.Last
	}
	return timeOf(u.earlier[key])
}

// timeOf converts Unix time, in which 0 stands for never.
func timeOf(unix int64) time.Time {
	if unix == 0 {
		return time.Time{}
	}
	return time.Unix(unix, 0).UTC()
}

// History returns the history of the ids from first to last, both included.
func (r Reader) History(first, last string) (*History, error) {
	return r.historyAt(time.Now(), first, last)
}

func (r Reader) historyAt(now time.Time, first, last string) (*History, error) {
	if r.Dir != "" {
		if h, err := readReleased(r.Dir); err != nil {
			return nil, err
		} else if h != nil {
			if err := r.checkStore(h.file); err != nil {
				return nil, err
			}
			return h, nil
		}
	}
	h := &History{Tokens: make(map[string]Use), spent: make(map[verifycache.Account]int64)}
	err := r.read(func(tx *transaction, saved time.Time) error {
		h.Saved = saved
		var id, earlier string
		var since, used, from, to, spent int64
		var u Use
		const tokens = "SELECT id, since_ns, uses, last, key, earlier, address FROM tokens WHERE id BETWEEN ? AND ?"
		for range tx.rows(tokens, []any{first, last}, &id, &since, &u.Uses, &used, &u.key, &earlier, &u.Address) {
			if u.Since, u.Last, u.earlier = time.Unix(0, since).UTC(), timeOf(used), nil; earlier != "" {
				u.earlier = parseSecrets(earlier)
			}
			if _, err := netip.ParseAddr(u.Address); u.Address != "" && (err != nil || strings.Contains(u.Address, "%")) {
				return errDamaged
			}
			h.Tokens[id] = u
		}
		for range tx.rows("SELECT from_ns, to_ns FROM pauses ORDER BY rowid", nil, &from, &to) {
			h.pauses = append(h.pauses, pause{time.Unix(0, from), time.Unix(0, to)})
		}
		for _, period := range []shadow.Period{shadow.Hour, shadow.Day, shadow.Month, shadow.Total} {
			a := verifycache.AccountOf("", period, now)
			const quotas = "SELECT id, spent FROM quotas WHERE period = ? AND start = ? AND id BETWEEN ? AND ?"
			for range tx.rows(quotas, []any{string(period), a.Start, first, last}, &a.ID, &spent) {
				h.spent[a] = spent
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return h, nil
}

// Spent returns how much of a token's or owner's quota is spent in the period that holds now.
func (h *History) Spent(id string, quota shadow.Quota, now time.Time) (spent int64, known bool) {
	return h.spent[verifycache.AccountOf(id, quota.Period, now)], h.spent != nil && !quota.IsZero()
}

// Unused reports whether a token is known to have gone unused for the whole of
// the latest span. One created within the span has not.
//
// Only tracked time counts towards the span. Nothing is claimed if more than a
// hundredth of it went untracked, or if the history is that far out of date.
func (h *History) Unused(id string, created time.Time, span time.Duration) bool {
	return h.unusedAt(time.Now(), id, created, span)
}

func (h *History) unusedAt(now time.Time, id string, created time.Time, span time.Duration) bool {
	allowed := span / 100
	if now.Sub(h.Saved) > max(allowed, overdue) {
		return false
	}
	start := h.Saved.Add(-span)
	for _, p := range slices.Backward(h.pauses) {
		if !p.To.After(start) {
			break
		}
		length := p.To.Sub(p.From)
		if allowed -= length; allowed < 0 {
			return false
		}
		start = start.Add(-length)
	}
	use := h.Tokens[id]
	// Uses are kept to the second, so one may be up to a second later than it says.
	usedSince := use.Last.Add(time.Second).After(start)
	return !use.Since.IsZero() && !use.Since.After(start) && !created.After(start) && !usedSince
}

// A Query chooses the rows of a [Report].
type Query struct {
	// Month is from [ParseMonth]. The empty one is the present month.
	Month string
	// ByOwner adds up the rows of each owner, under the owner's id. The tokens that
	// had no owner share one row, with an empty id.
	ByOwner bool
	// Keep, if set, chooses among the rows of tokens. scopes are those that the token
	// held at its latest request under that owner in that month, separated by spaces.
	Keep func(id, owner, scopes string) bool
}

// ParseMonth checks a month such as 2026-12. The error does not quote it.
func ParseMonth(text string) (month string, err error) {
	if _, err := time.Parse(monthLayout, text); err != nil {
		return "", errors.New("a month is written like 2026-12")
	}
	return text, nil
}

// A Report is the usage of one month, in UTC. Every request before its AsOf is in it.
type Report = wire.Usage

// A Row is the usage of one token under one owner, or that of one owner.
type Row = wire.UsageRow

// Report returns a month's usage.
func (r Reader) Report(q Query) (*Report, error) {
	report := &Report{Month: cmp.Or(q.Month, time.Now().UTC().Format(monthLayout)), Rows: []Row{}}
	err := r.read(func(tx *transaction, saved time.Time) error {
		report.AsOf = saved
		var row Row
		var scopes string
		const query = "SELECT id, owner, requests, cost, refused, scopes FROM usage WHERE month = ?"
		for range tx.rows(query, []any{report.Month}, &row.ID, &row.Owner, &row.Requests, &row.Cost, &row.Refused, &scopes) {
			if shadow.CheckID(row.ID) != nil || row.Owner != "" && shadow.CheckID(row.Owner) != nil {
				return errDamaged
			}
			if q.Keep == nil || q.Keep(row.ID, row.Owner, scopes) {
				row.ID, row.Owner = secret.RedactStored(row.ID), secret.RedactStored(row.Owner)
				report.Rows = append(report.Rows, row)
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if q.ByOwner {
		report.Rows = byOwner(report.Rows)
	}
	slices.SortFunc(report.Rows, func(a, b Row) int {
		if a.Requests != b.Requests {
			return cmp.Compare(b.Requests, a.Requests)
		}
		return cmp.Or(cmp.Compare(b.Cost, a.Cost), strings.Compare(a.ID, b.ID), strings.Compare(a.Owner, b.Owner))
	})
	return report, nil
}

func byOwner(tokens []Row) []Row {
	owners, index := []Row{}, make(map[string]int)
	for _, row := range tokens {
		i, found := index[row.Owner]
		if !found {
			i, index[row.Owner] = len(owners), len(owners)
			owners = append(owners, Row{ID: row.Owner, Owner: row.Owner})
		}
		owners[i].Requests += row.Requests
		owners[i].Cost += row.Cost
		owners[i].Refused += row.Refused
	}
	return owners
}
