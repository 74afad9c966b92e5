package admin

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow/manage"
)

// A ledger has what the writers have been told. An id whose last edit got no reply is in neither map.
type ledger struct {
	mu      sync.Mutex
	created map[string]string // the secrets, by id
	deleted map[string]bool
}

func (l *ledger) note(record func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	record()
}

// churn creates a token and deletes every second one, until an edit fails or ctx ends.
func (l *ledger) churn(ctx context.Context, prefix string, create func(id string) (string, error), remove func(id string) error, progress func()) error {
	for i := 0; ctx.Err() == nil; i++ {
		id := fmt.Sprint(prefix, i)
		secret, err := create(id)
		if err != nil {
			return err
		}
		l.note(func() { l.created[id] = secret })
		if i%2 == 1 {
			l.note(func() { delete(l.created, id) })
			if err := remove(id); err != nil {
				return err
			}
			l.note(func() { l.deleted[id] = true })
			progress()
		}
	}
	return nil
}

func TestKillLosesNoAcknowledgedEdit(t *testing.T) {
	const clients = 8
	kills := 25
	if os.Getenv("TOKEND_PROOF") == "long" {
		kills = 500
	}
	h := newHost(t, "--issue-max", "1000000")
	l := &ledger{created: map[string]string{}, deleted: map[string]bool{}}
	var process *rig.Process
	cliDeletes := 0

	for round := range kills {
		process = h.startAdmin()
		issuer := h.issuer()
		ctx, stopCLI := context.WithCancel(t.Context())
		var writers sync.WaitGroup
		apiRuns, cliRuns := make(chan struct{}), make(chan struct{})
		apiStarted, cliStarted := sync.OnceFunc(func() { close(apiRuns) }), sync.OnceFunc(func() { close(cliRuns) })
		for i := range clients {
			writers.Go(func() {
				defer apiStarted()
				err := l.churn(t.Context(), fmt.Sprintf("cust-%d-%d-", round, i), func(id string) (string, error) {
					issued, err := issuer.Create(t.Context(), id, client.TokenFields{})
					return issued.Secret, err
				}, func(id string) error { return issuer.Delete(t.Context(), id) }, apiStarted)
				if refusal, ok := errors.AsType[*client.AdminError](err); ok {
					t.Errorf("only the kill should end a client, not %v", refusal)
				}
			})
		}
		writers.Go(func() {
			defer cliStarted()
			if err := l.churn(ctx, fmt.Sprintf("cust-%d-cli-", round), func(id string) (string, error) {
				return h.Run("", "create", id, "--scheme", "sha256")
			}, func(id string) error {
				_, err := h.Run("", "delete", id)
				return err
			}, func() { cliDeletes++; cliStarted() }); err != nil {
				t.Error(err)
			}
		})
		<-apiRuns
		<-cliRuns
		time.Sleep(rand.N(30 * time.Millisecond))
		rig.Must(t, process.Signal(syscall.SIGKILL))
		_ = process.Wait() // it says "killed"
		stopCLI()
		writers.Wait()
		l.check(t, h.File)
	}

	logged := map[string]bool{}
	for line := range strings.Lines(process.Log()) {
		if _, edit, found := strings.Cut(line, "msg=edit "); found {
			edit, _, _ = strings.Cut(edit, " actor=shop ")
			logged[edit] = true
		}
	}
	for id := range l.created {
		if !strings.Contains(id, "cli") && !logged["verb=create ids=["+id+"]"] {
			t.Errorf("%s got a 201, but the log does not say so", id)
		}
	}
	for id := range l.deleted {
		if !strings.Contains(id, "cli") && !logged["verb=delete ids=["+id+"]"] {
			t.Errorf("%s got a 204, but the log does not say so", id)
		}
	}
	t.Logf("%d kills: %d tokens kept and %d deleted, %d of those by the CLI", kills, len(l.created), len(l.deleted), cliDeletes)
	if cliDeletes < kills || len(l.deleted)-cliDeletes < kills {
		t.Error("the API and the CLI did not both edit before each kill")
	}
}

func (l *ledger) check(t *testing.T, file string) {
	t.Helper()
	store, err := manage.File(file).Read(t.Context())
	rig.Must(t, err)
	for id, secret := range l.created {
		if e := store.ByID(id); e == nil || !e.Token().Current.Holds([]byte(secret)) {
			t.Fatalf("%s was created, but is not in the store with its secret", id)
		}
	}
	for id := range l.deleted {
		if store.ByID(id) != nil {
			t.Fatalf("%s was deleted, but is in the store", id)
		}
	}
}
