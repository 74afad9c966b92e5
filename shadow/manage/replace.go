package manage

import (
	"context"
	"errors"
	"fmt"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
)

// Replace makes the tokens those of next, which a person has made by editing a
// copy of base. It fails with [lockfile.ErrChanged] unless they are still those
// of base, so it never undoes a revocation that was made meanwhile.
func (m *Manager) Replace(ctx context.Context, base, next *shadow.Snapshot) (Result, error) {
	if next.Proxmox() {
		return Result{}, invalid("entry", errors.New(`the fields "version" and "tokens" are missing`))
	}
	var changed []string
	for _, c := range shadow.Changes(base, next) {
		changed = append(changed, c.ID)
		if c.New == nil {
			continue
		}
		var old shadow.Token
		if c.Old != nil {
			old = c.Old.Token()
		}
		if err := checkNoSecret(c.New.Token(), old, nil); err != nil {
			return Result{}, fmt.Errorf("%s: %w", shadow.Quote(c.ID), err)
		}
	}
	return m.edit(ctx, EditOptions{}, func(d *shadow.Draft, r *Result) error {
		current, err := d.Snapshot()
		if err != nil {
			return err
		}
		if current.EntriesDigest() != base.EntriesDigest() {
			return lockfile.ErrChanged
		}
		r.Changed = changed
		return d.Replace(next)
	})
}
