package usage

import (
	"context"
	"errors"
	"io/fs"
	"iter"
	"os"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/verifycache"
)

// recallPause is the least time between two rounds of returning grants to a fleet.
const recallPause = 200 * time.Millisecond

// Grant implements [verifycache.Ledger]. In a fleet it takes each grant from etcd, and
// records it in the database too, so that the host still knows what it has spent if
// etcd is lost.
func (t *Tracker) Grant(ctx context.Context, asks []verifycache.Ask) ([]verifycache.Grant, error) {
	decide := t.grantAlone
	if t.inFleet() {
		answers, err := t.askFleet(ctx, asks)
		if err != nil {
			return nil, err
		}
		decide = func(i int, _ verifycache.Ask, _ fleet.Spending) (fleet.Grant, error) { return answers[i], nil }
	}
	grants := make([]verifycache.Grant, len(asks))
	err := t.write(func(tx *transaction) error {
		for i, ask := range asks {
			known := readAccount(tx, ask.Holding)
			g, err := decide(i, ask, known)
			if err != nil {
				return err
			}
			grants[i] = g.Grant
			granted := ask.Keep + g.Amount
			if !g.Failed && (granted != known.Granted || g.Elsewhere != known.Elsewhere) {
				tx.exec("REPLACE INTO quotas VALUES (?, ?, ?, ?, ?, ?, ?, ?)", string(ask.Period), ask.Start, ask.ID,
					known.Earlier+granted, known.Earlier+ask.Spent, ask.Holder, known.Earlier, g.Elsewhere)
			}
		}
		return nil
	})
	return grants, err
}

// inFleet also holds for a store that is not a mirror because an old one was put back.
func (t *Tracker) inFleet() bool {
	status := t.store.Status()
	_, mirror := status.LastGood.Mirror()
	return mirror || fleet.Joined(status.Path)
}

// grantAlone answers an ask on a host that is in no fleet. What the hosts of a fleet
// that it has left were granted stays spent.
func (t *Tracker) grantAlone(i int, ask verifycache.Ask, known fleet.Spending) (g fleet.Grant, err error) {
	if i == 0 {
		if err := t.kept.refresh(t.store.Status().Path); err != nil {
			return g, err
		}
	}
	if t.kept.usage != nil {
		g.Elsewhere, err = t.kept.usage.Elsewhere(ask.Account)
	}
	g.Elsewhere = max(g.Elsewhere, known.Elsewhere)
	g.Others = known.Earlier + g.Elsewhere
	g.Amount = ask.Amount(g.Others, 1)
	return g, err
}

// keptUsage is the usage of a fleet that the host has left. Only Grant uses it.
type keptUsage struct {
	usage   *fleet.Usage // nil for none
	modTime time.Time
}

func (k *keptUsage) refresh(store string) error {
	info, err := os.Stat(fleet.KeptUsagePath(store))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		*k, err = keptUsage{}, nil
	case err == nil && !info.ModTime().Equal(k.modTime):
		if k.usage, err = fleet.KeptUsage(store); err == nil {
			k.modTime = info.ModTime()
		}
	}
	return err
}

func (t *Tracker) askFleet(ctx context.Context, asks []verifycache.Ask) ([]fleet.Grant, error) {
	t.turn++
	numbered := make([]fleet.Ask, len(asks))
	err := t.write(func(tx *transaction) error {
		for i, ask := range asks {
			known := readAccount(tx, ask.Holding)
			numbered[i] = fleet.Ask{Ask: ask, Earlier: known.Earlier, Elsewhere: known.Elsewhere, Turn: t.turn}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	grants, err := t.fleet.Grant(ctx, numbered)
	if err != nil && !t.fleetFailed {
		t.log.Error("cannot get grants from the fleet; tokens with a quota become unavailable", "error", err.Error())
	}
	t.fleetFailed = err != nil
	return grants, err
}

// followRecalls returns the grants that other hosts wait for, until ctx ends.
func (t *Tracker) followRecalls(ctx context.Context) {
	for pause := time.Duration(0); sleep(ctx, pause); {
		if pause = time.Second; !t.inFleet() {
			continue
		}
		accounts, err := t.fleet.Recalled(ctx)
		if err == nil { // a failure shows when this host needs a grant itself
			pause = recallPause
		}
		for _, account := range accounts {
			t.verifier.ReturnGrant(account)
		}
	}
}

const spendingColumns = "holder, granted - earlier, spent - earlier, earlier, elsewhere"

// readAccount returns an account as a holder finds it. A new holder starts with nothing.
func readAccount(tx *transaction, h verifycache.Holding) (s fleet.Spending) {
	tx.row("SELECT "+spendingColumns+" FROM quotas WHERE period = ? AND start = ? AND id = ?",
		[]any{string(h.Period), h.Start, h.ID}, &s.Holder, &s.Granted, &s.Spent, &s.Earlier, &s.Elsewhere)
	if s.Holder != h.Holder {
		return fleet.Spending{Earlier: s.Earlier + s.Granted, Elsewhere: s.Elsewhere}
	}
	return s
}

// readSpending returns the accounts of a range of ids, in the periods that hold now.
func readSpending(tx *transaction, first, last string, now time.Time) iter.Seq[fleet.Spending] {
	const query = "SELECT id, " + spendingColumns + " FROM quotas WHERE period = ? AND start = ? AND id BETWEEN ? AND ?"
	return func(yield func(fleet.Spending) bool) {
		for _, period := range []shadow.Period{shadow.Hour, shadow.Day, shadow.Month, shadow.Total} {
			var s fleet.Spending
			s.Account = verifycache.AccountOf("", period, now)
			args := []any{string(period), s.Start, first, last}
			for range tx.rows(query, args, &s.ID, &s.Holder, &s.Granted, &s.Spent, &s.Earlier, &s.Elsewhere) {
				if !yield(s) {
					return
				}
			}
		}
	}
}

// Spending returns what this host knows to be spent of quotas, for a fleet that it enters.
func (r Reader) Spending() (all []fleet.Spending, err error) {
	err = r.read(func(tx *transaction, _ time.Time) error {
		for s := range readSpending(tx, "", AfterAll, time.Now()) {
			if shadow.CheckID(s.ID) != nil || min(s.Spent, s.Granted-s.Spent, s.Earlier, s.Elsewhere) < 0 {
				return errDamaged
			}
			all = append(all, s)
		}
		return nil
	})
	if r.Dir == "" || errors.Is(err, fs.ErrNotExist) || errors.Is(err, errOtherStore) {
		return nil, nil
	}
	return all, err
}

// saveSpent notes how much of a grant has been spent. Only readers need that.
func saveSpent(tx *transaction, h verifycache.Holding) {
	tx.exec(`UPDATE quotas SET spent = max(spent, earlier + ?)
		WHERE period = ? AND start = ? AND id = ? AND holder = ?`,
		h.Spent, string(h.Period), h.Start, h.ID, h.Holder)
}
