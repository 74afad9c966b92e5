//go:build integration

package fleet

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func deleteAll(ids []string) func(*shadow.Draft) error {
	return func(d *shadow.Draft) (err error) {
		for _, id := range ids {
			err = errors.Join(err, d.Delete(id))
		}
		return err
	}
}

func disableAll(ids []string) func(*shadow.Draft) error {
	return func(d *shadow.Draft) error {
		for _, id := range ids {
			if _, err := d.Disable(id); err != nil {
				return err
			}
		}
		return nil
	}
}

// The application here is always faster: whenever the revocation is about to
// write, it starts an edit, which either gets in first or takes a place behind it.
func TestARevocationGetsPastAnApplicationThatNeverPauses(t *testing.T) {
	for name, c := range map[string]struct {
		change  func([]string) func(*shadow.Draft) error
		ids     int
		staging bool
	}{
		"one token":              {deleteAll, 1, false},
		"thousands":              {deleteAll, tooMany, false},
		"too many for a request": {disableAll, tooMany, true},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newFleet(t, 0)
			a.put(add(manyIDs(c.ids)...))
			application := b.backend(briefly)
			var creating sync.WaitGroup
			defer creating.Wait()
			var attempts, staged atomic.Int64
			backend, connection := a.interceptedBackend(briefly)
			connection.intercept(func(r request, send func() error) error {
				if !r.writes() || !r.touches("/data/t/") {
					return send()
				}
				n := attempts.Add(1)
				if !swapsHead(r) {
					staged.Add(1)
				}
				var done atomic.Bool
				creating.Go(func() {
					defer done.Store(true)
					err := application.Edit(t.Context(), manage.EditOptions{}, add(fmt.Sprint("created-", n)))
					if _, stored := errors.AsType[*manage.UnconfirmedError](err); !stored {
						t.Errorf("the application's edit: %v", err)
					}
				})
				rig.Eventually(t, "the application's edit", func() bool { return done.Load() || a.countKeys(a.queue()) > 1 })
				return send()
			})
			wantError(t, backend.Edit(t.Context(), manage.EditOptions{}, c.change(manyIDs(c.ids))), "not confirmed")
			creating.Wait()
			// The store takes two requests to stage. A slow one may be sent again.
			if n := attempts.Load(); n > 6 || c.staging != (staged.Load() > 0) {
				t.Errorf("the revocation wrote %d times, and staged in %d of them", n, staged.Load())
			}
			if e := a.fleetTokens().ByID("bulk-0"); e != nil && !e.Disabled() || a.countKeys(a.queue()) > 0 {
				t.Error("the token is live, or an edit has kept its place")
			}
		})
	}
}

func TestThePlaceOfADeadProcessIsRemoved(t *testing.T) {
	a, _ := newFleet(t, 0)
	_, err := a.client.Put(t.Context(), a.queue()+"import", editValue)
	must(t, err)
	if a.put(revoke); a.countKeys(a.queue()) != 1 {
		t.Error("a revocation has waited for another kind of edit")
	}
	if a.put(add("new")); a.countKeys(a.queue()) != 0 {
		t.Error("an edit has neither waited nor removed the place")
	}
}

func TestALargeEditThatKeepsLosingStopsStaging(t *testing.T) {
	a, b := newFleet(t, 0)
	a.put(add("one", "two", "three", "four"))
	victims := []string{"one", "two", "three", "four"}
	backend, c := a.interceptedBackend(briefly)
	c.intercept(func(r request, send func() error) error {
		if swapsHead(r) && len(victims) > 0 {
			wantError(t, b.edit(briefly, deleteAll(victims[:1])), "not confirmed")
			victims = victims[1:]
		}
		return send()
	})
	wantError(t, backend.Edit(t.Context(), manage.EditOptions{}, add(manyIDs(tooMany)...)), "fewer tokens at a time")
}
