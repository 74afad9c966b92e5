// Package merge adds another system's accounts to a token.shadow, all or nothing.
//
// Hashing is too slow to do under the writers' lock. So an import is worked
// out twice: against the file as it stands, to find what needs hashing and to
// fail early, and again under the lock, from those results. If a secret that
// was compared has changed in between, it starts over with what it has learnt.
package merge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
)

const maxAttempts = 5

var errOvertaken = errors.New("other writers keep changing the tokens that are being imported; try again")

// Options say how to import.
type Options struct {
	Scopes    []string    // for the ids that are added
	Cost      shadow.Cost // for plaintext secrets
	Overwrite bool
	DryRun    bool
	// Progress, if set, is told of each batch of slow work. The function that it
	// returns is called, from any goroutine, as each of the steps ends.
	Progress func(task string, steps int) (stepDone func())
}

// A Summary lists ids by what an import does with them.
type Summary struct {
	Added, Unchanged, Overwritten []string
	// Warnings are about ids that were in the store and stay other than was asked.
	Warnings []importfile.Remark
}

// Conflicts is the error for accounts whose ids are in the store and cannot be replaced.
type Conflicts struct {
	OtherSecret []importfile.Remark // Overwrite would replace these
	Locked      []importfile.Remark
}

func (c *Conflicts) Error() string {
	return fmt.Sprintf("the store conflicts with %d of the accounts", len(c.OtherSecret)+len(c.Locked))
}

// Import merges accounts, whose ids must be distinct, into the store at path.
// It makes a missing store.
func Import(ctx context.Context, path string, accounts []importfile.Account, o Options) (Summary, error) {
	m := merger{Options: o, arrivals: make([]arrival, len(accounts))}
	for i := range accounts {
		m.arrivals[i] = arrival{Account: &accounts[i], credential: shadow.Credential{Hash: accounts[i].Hash}}
	}
	for range maxAttempts {
		if summary, err := m.attempt(ctx, path); !errors.Is(err, errOvertaken) {
			return summary, err
		}
	}
	return Summary{}, errOvertaken
}

type merger struct {
	Options
	arrivals []arrival
}

// A lookup finds a stored token. The fault says why its entry is locked.
type lookup func(id string) (t shadow.Token, found bool, fault error)

func (m *merger) attempt(ctx context.Context, path string) (Summary, error) {
	stored, err := readStore(path)
	if err != nil {
		return Summary{}, err
	}
	if err := m.comparePlaintext(ctx, stored); err != nil {
		return Summary{}, err
	}
	summary, err := m.merge(stored, func(shadow.Token) error { return nil })
	if err != nil || m.DryRun {
		return summary, err
	}
	// A store that cannot be locked should fail now, not after an hour of hashing.
	if err := lockfile.Update(ctx, path, func(*os.File) ([]byte, error) { return nil, nil }); err != nil {
		return Summary{}, err
	}
	if err := m.hashPlaintext(ctx); err != nil {
		return Summary{}, err
	}
	err = shadow.EditOrCreate(ctx, path, func(d *shadow.Draft) (err error) {
		summary, err = m.merge(inDraft(d), func(t shadow.Token) error {
			if t.Current.Hash == (shadow.Hash{}) { // its stored twin was deleted meanwhile
				return errOvertaken
			}
			_, err := d.Put(t)
			return err
		})
		return err
	})
	return summary, err
}

// merge decides on every arrival, and hands the tokens that change to put.
func (m *merger) merge(stored lookup, put func(shadow.Token) error) (Summary, error) {
	var (
		summary   Summary
		conflicts Conflicts
		now       = time.Now().UTC().Truncate(time.Second)
	)
	for i := range m.arrivals {
		a := &m.arrivals[i]
		remark := func(reason string) importfile.Remark { return importfile.Remark{Place: a.Place, Reason: reason} }
		t, found, fault := stored(a.ID)
		same, known := a.isSecretOf(t.Current)
		stricter := a.Disabled && !t.Disabled || !importfile.EarlierExpiry(t.Expires, a.Expires).Equal(t.Expires)
		if found && slices.ContainsFunc(m.Scopes, func(scope string) bool { return !slices.Contains(t.Scopes, scope) }) {
			summary.Warnings = append(summary.Warnings, remark("it is in the store already, so it does not get the scopes given"))
		}
		switch {
		case fault != nil:
			// Whether it was meant to be disabled is unknown, so it cannot be merged.
			conflicts.Locked = append(conflicts.Locked, remark("its entry in the store is locked"))
			continue
		case !found:
			t = shadow.Token{ID: a.ID, Scopes: m.Scopes, Created: now}
			summary.Added = append(summary.Added, a.ID)
		case !known:
			return Summary{}, errOvertaken
		case m.Overwrite && (!same || stricter || len(t.Previous) > 0):
			summary.Overwritten = append(summary.Overwritten, a.ID)
		case !same:
			conflicts.OtherSecret = append(conflicts.OtherSecret, remark("the store has this id with another secret"))
			continue
		default:
			summary.Unchanged = append(summary.Unchanged, a.ID)
			if stricter {
				summary.Warnings = append(summary.Warnings, remark("the source disables it or ends it sooner than the store does; --overwrite carries that over"))
			}
			continue
		}

		if !found || !same {
			t.Current = a.credential
		}
		t.Previous = nil
		t.Comment = cmp.Or(t.Comment, a.Comment)
		t.Expires = importfile.EarlierExpiry(t.Expires, a.Expires)
		t.Disabled = t.Disabled || a.Disabled
		if err := put(t); err != nil {
			return Summary{}, err
		}
	}
	if len(conflicts.OtherSecret)+len(conflicts.Locked) > 0 {
		return Summary{}, &conflicts
	}
	return summary, nil
}

// readStore reads the store without the lock.
func readStore(path string) (lookup, error) {
	snapshot, err := shadow.Read(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		snapshot = new(shadow.Snapshot)
	case err != nil:
		return nil, err
	case snapshot.Proxmox():
		return nil, fmt.Errorf("%s: %w", path, shadow.ErrProxmox)
	}
	now := time.Now()
	return func(id string) (shadow.Token, bool, error) {
		e := snapshot.ByID(id)
		if e == nil {
			return shadow.Token{}, false, nil
		}
		return e.Token(), true, e.Fault(now)
	}, nil
}

func inDraft(d *shadow.Draft) lookup {
	return func(id string) (shadow.Token, bool, error) {
		if !d.Has(id) {
			return shadow.Token{}, false, nil
		}
		t, err := d.Get(id)
		return t, true, err
	}
}
