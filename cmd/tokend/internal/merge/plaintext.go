package merge

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
	"github.com/tokend/tokend/shadow"
)

// maxWorkers bounds memory on a large machine: one hash may take 256 MiB.
const maxWorkers = 8

// An arrival is an account, and the results of the slow work on its plaintext.
type arrival struct {
	*importfile.Account
	credential shadow.Credential // zero until the plaintext is hashed

	comparedWith shadow.Credential
	matched      bool
}

// isSecretOf reports whether the arrival has the secret that c was made from,
// and whether that is known without hashing. Of two hashes with different
// salts nothing can be told, so they count as different secrets.
func (a *arrival) isSecretOf(c shadow.Credential) (same, known bool) {
	if a.Plaintext == "" {
		return c.Hash == a.Hash, true
	}
	return a.matched, c.Hash == a.comparedWith.Hash && c.Key == a.comparedWith.Key
}

// comparePlaintext checks each plaintext against the secret stored under its id.
func (m *merger) comparePlaintext(ctx context.Context, stored lookup) error {
	var batch []*arrival
	for i := range m.arrivals {
		a := &m.arrivals[i]
		if a.Plaintext == "" {
			continue
		}
		t, found, fault := stored(a.ID)
		if _, known := a.isSecretOf(t.Current); known {
			continue
		}
		a.comparedWith, a.matched = t.Current, false
		if found && fault == nil {
			batch = append(batch, a)
		}
	}
	return m.inParallel(ctx, "comparing secrets", batch, func(a *arrival) error {
		a.matched = a.comparedWith.Holds([]byte(a.Plaintext))
		return nil
	})
}

// hashPlaintext hashes each plaintext that the store does not hold already.
func (m *merger) hashPlaintext(ctx context.Context) error {
	var batch []*arrival
	for i := range m.arrivals {
		if a := &m.arrivals[i]; a.credential.Hash == (shadow.Hash{}) && !a.matched {
			batch = append(batch, a)
		}
	}
	return m.inParallel(ctx, "hashing secrets", batch, func(a *arrival) (err error) {
		a.credential, err = shadow.NewCredential([]byte(a.Plaintext), m.Cost)
		return err
	})
}

func (m *merger) inParallel(ctx context.Context, task string, batch []*arrival, work func(*arrival) error) error {
	if len(batch) == 0 {
		return nil
	}
	stepDone := func() {}
	if m.Progress != nil {
		stepDone = m.Progress(task, len(batch))
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(min(runtime.GOMAXPROCS(0), maxWorkers))
	for _, a := range batch {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			defer stepDone()
			return work(a)
		})
	}
	return group.Wait()
}
