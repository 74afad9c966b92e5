package manage

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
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
		added := addedTexts(tokenOf(c.New), tokenOf(c.Old))
		if err := cmp.Or(checkNoSecret(added, nil), checkNoStoredKey(added, next), checkGrowth(c)); err != nil {
			if e, _ := errors.AsType[*InvalidError](err); e.Field != "id" {
				err = fmt.Errorf("%s: %w", secret.Quote(c.ID), err)
			}
			return Result{}, err
		}
	}
	return m.edit(ctx, action{verb: "edit"}, func(d *shadow.Draft, r *Result) error {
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
