package admin

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tokend/tokend/api/client"
)

// Whoever steals an issuer can keep the file lock in use. An operator must still get it.
func TestAnIssuerIsRevokedInTheMiddleOfItsFlood(t *testing.T) {
	const clients, maxEdits = 64, 5000 // for each
	h := newHost(t)
	h.startAdmin()
	issuer := h.issuer()
	var revoked atomic.Bool
	var started, ended sync.WaitGroup
	for range clients {
		started.Add(1)
		ended.Go(func() {
			issued, err := issuer.Create(t.Context(), "", client.TokenFields{})
			started.Done()
			for i := 0; err == nil && i < maxEdits; i++ {
				late := revoked.Load()
				_, err = issuer.Update(t.Context(), issued.ID, client.TokenFields{Comment: new(fmt.Sprint(i))})
				if late && err == nil {
					t.Error("an edit that was sent after the revocation was made")
				}
			}
			if refusal, ok := errors.AsType[*client.AdminError](err); !ok || refusal.Status != 401 {
				t.Errorf("a client ended with %v, want 401", err)
			}
		})
	}
	started.Wait()
	_, err := h.Run("", "disable", "shop")
	revoked.Store(err == nil)
	ended.Wait()
	if err != nil {
		t.Error(err)
	}
}
