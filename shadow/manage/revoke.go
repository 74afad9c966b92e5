package manage

import (
	"context"
	"errors"
	"slices"

	"github.com/tokend/tokend/shadow"
)

// A Selection names the tokens of one edit.
type Selection struct {
	IDs []string
	// Secret selects every entry that lists this generated or foreign token, as
	// its current secret or an earlier one, whatever the entry's state.
	Secret []byte
	// MissingOK passes over ids and a Secret that are not in the store. Without
	// it they fail the edit with [shadow.ErrNoSuchID].
	MissingOK bool
	// WithTokens lets Delete remove an owner that has tokens. It disables the owner,
	// and then removes it and its tokens in a second edit.
	WithTokens bool
}

// Disable switches tokens off and keeps them.
func (m *Manager) Disable(ctx context.Context, s Selection) (Result, error) {
	return m.editEach(ctx, s, func(d *shadow.Draft, id string) (bool, error) {
		changed, err := d.Disable(id)
		if errors.Is(err, shadow.ErrLocked) {
			err = &LockedError{ID: id, Err: err}
		}
		return changed, err
	})
}

// Enable switches disabled tokens on again.
func (m *Manager) Enable(ctx context.Context, s Selection) (Result, error) {
	return m.editEach(ctx, s, func(d *shadow.Draft, id string) (bool, error) {
		t, err := get(d, id)
		if err != nil {
			return false, err
		}
		t.Disabled = false
		return d.Put(t)
	})
}

// Delete removes entries, locked ones too. It fails with [ErrHasTokens] rather
// than leave tokens without their owner.
func (m *Manager) Delete(ctx context.Context, s Selection) (Result, error) {
	if s.WithTokens {
		if disabled, err := m.editEach(ctx, s, disableOwner); !disabled.Stored {
			return Result{}, err
		}
	}
	return m.editEach(ctx, s, func(d *shadow.Draft, id string) (bool, error) { return true, d.Delete(id) },
		func(d *shadow.Draft, r *Result) error { return settleTokens(d, r, s.WithTokens) })
}

// editEach changes every selected id, once each, and then runs the changes in finish, in one edit.
func (m *Manager) editEach(ctx context.Context, s Selection, changeOne func(*shadow.Draft, string) (changed bool, err error),
	finish ...change) (Result, error) {
	var search *search
	if s.Secret != nil {
		var err error
		if search, err = newSearch(s.Secret); err != nil {
			return Result{}, err
		}
	}
	return m.edit(ctx, EditOptions{}, func(d *shadow.Draft, r *Result) error {
		before, err := d.Snapshot()
		if err != nil {
			return err
		}
		ids := s.IDs
		if search != nil {
			owners, err := search.owners(before)
			if err != nil {
				return err
			}
			if len(owners) == 0 && !s.MissingOK {
				return errUnknownSecret
			}
			ids = slices.Concat(ids, owners)
		}
		for _, id := range sortedSet(ids) {
			switch {
			case d.Has(id):
			case checkNoStoredKey([]publicText{{"id", id}}, before) != nil:
				// If it were skipped as missing, it would stay valid while its owner thinks it revoked.
				return invalid("id", errors.New("that is a foreign token of the store, and not an id"))
			case s.MissingOK:
				continue
			default:
				return shadow.NoSuchID(id)
			}
			changed, err := changeOne(d, id)
			if err != nil {
				return err
			}
			r.record(id, changed)
		}
		for _, c := range finish {
			if err := c(d, r); err != nil {
				return err
			}
		}
		return nil
	})
}
