package usage

import (
	"context"
	"errors"

	"github.com/tokend/tokend/verifycache"
)

var errMirror = errors.New("the store is a fleet's mirror, and one host's ledger cannot keep a fleet's quota")

// Grant implements [verifycache.Ledger] for a host that is in no fleet.
func (t *Tracker) Grant(_ context.Context, asks []verifycache.Ask) ([]verifycache.Grant, error) {
	if _, mirror := t.store.Status().LastGood.Mirror(); mirror {
		t.warnOfMirror.Do(func() { t.log.Error("tokens with a quota are unavailable", "cause", errMirror.Error()) })
		return nil, errMirror
	}
	grants := make([]verifycache.Grant, len(asks))
	err := t.write(func(tx *transaction) error {
		for i, ask := range asks {
			grants[i] = grant(tx, ask)
		}
		return nil
	})
	return grants, err
}

func grant(tx *transaction, ask verifycache.Ask) verifycache.Grant {
	var granted, holder, others int64
	tx.row("SELECT granted, holder, others FROM quotas WHERE period = ? AND start = ? AND id = ?",
		[]any{string(ask.Period), ask.Start, ask.ID}, &granted, &holder, &others)
	if holder != ask.Holder {
		others = granted
	}
	amount := ask.Amount(others, 1)
	if total := others + ask.Keep + amount; total != granted {
		tx.exec("REPLACE INTO quotas VALUES (?, ?, ?, ?, ?, ?, ?)",
			string(ask.Period), ask.Start, ask.ID, total, others+ask.Spent, ask.Holder, others)
	}
	return verifycache.Grant{Amount: amount, Others: others}
}

// saveSpent notes how much of a grant has been spent. Only readers need that.
func saveSpent(tx *transaction, h verifycache.Holding) {
	tx.exec("UPDATE quotas SET spent = max(spent, others + ?) WHERE period = ? AND start = ? AND id = ? AND holder = ?",
		h.Spent, string(h.Period), h.Start, h.ID, h.Holder)
}
