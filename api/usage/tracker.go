package usage

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"modernc.org/sqlite"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/verifycache"
)

const (
	// A tracker saves each tick if anything has happened, or less often so that saving
	// takes one part in saveShare of its time. It saves each heartbeat in any case,
	// which tells readers that tracking goes on.
	tick      = time.Second
	saveShare = 20
	heartbeat = time.Minute
	// overdue is the time without a save that shows that tracking has stopped.
	overdue = 3 * heartbeat

	// smallStore is the most tokens for which Start waits for the first save.
	smallStore = 10_000
	// stopWait is how long a stop waits for the ledger to take grants back, and for a fleet to take the last report.
	stopWait = 10 * time.Second
)

// A Tracker counts requests in memory and saves them to usage.db. It is the
// ledger of quotas too. Its methods are safe for concurrent use.
type Tracker struct {
	dir   string
	store *shadow.Store
	log   *slog.Logger
	now   func() time.Time

	mu     sync.Mutex // never held while the disk is used
	recent *interval

	writeMu      sync.Mutex
	writer       *writer // nil until it could be opened
	started      time.Time
	stopped      bool
	failure      atomic.Pointer[error] // of the latest write
	failedWrites atomic.Uint64

	fleet *fleet.Ledger
	saves atomic.Uint64 // transactions that have saved something to report

	// These are for Grant, of which one call runs at a time.
	kept        keptUsage
	turn        int64
	fleetFailed bool

	saver // used by one goroutine at a time
}

// An interval is what happened between two saves.
type interval struct {
	counts  counts
	changes []change
	// ended gives, for each id whose token was deleted or replaced, how many
	// counts there were by then. Those are not the last use of a new token with that id.
	ended  map[string]uint32
	pauses []pause

	// These are set when the interval ends. Saving takes rows off the fronts of the lists.
	end      time.Time
	order    []uint32 // of counts
	spending []verifycache.Holding
}

func newInterval() *interval { return &interval{ended: make(map[string]uint32)} }

// A change gives an id to a new token at some time or, with the time 0, removes it.
type change struct {
	id    string
	since int64 // Unix time in nanoseconds
}

// NewTracker returns a tracker of store's tokens for the state directory dir. Give the
// verifier the tracker as its Ledger and [Tracker.Count] as its OnUse, and call [Tracker.Start].
func NewTracker(dir string, store *shadow.Store, log *slog.Logger) *Tracker {
	return newTracker(dir, store, log, time.Now)
}

func newTracker(dir string, store *shadow.Store, log *slog.Logger, now func() time.Time) *Tracker {
	t := &Tracker{dir: dir, store: store, log: log, now: now, recent: newInterval(), started: now()}
	t.lastTick, t.fleet = t.started, fleet.OpenLedger(store.Status().Path)
	store.OnChange(t.noteChanges)
	return t
}

// Count counts one request.
func (t *Tracker) Count(use verifycache.Use) {
	t.mu.Lock()
	t.recent.counts.add(&use)
	t.mu.Unlock()
}

// noteChanges keeps a new token from inheriting the last use of an earlier one with its id.
func (t *Tracker) noteChanges(changes []shadow.Change) {
	isToken := func(e *shadow.Entry) bool { return e != nil && e.Kind() == shadow.KindToken }
	now := t.now()
	for _, c := range changes {
		was, is := isToken(c.Old), isToken(c.New)
		if was == is && !(is && c.Old.Fault(now) == nil && c.New.Token().Created.After(c.Old.Token().Created)) {
			continue
		}
		change := change{id: strings.Clone(c.ID)}
		if is {
			change.since = now.UnixNano()
		}
		t.mu.Lock()
		if t.recent.changes = append(t.recent.changes, change); was {
			t.recent.ended[change.id] = t.recent.counts.len
		}
		t.mu.Unlock()
	}
}

// Start begins to save. stop returns the verifier's grants and saves for the last
// time; call it once nothing is accepted any more. Failures are logged, and tried again.
func (t *Tracker) Start(verifier *verifycache.Verifier) (stop func()) {
	t.verifier = verifier
	if t.store.Status().LastGood.Len() <= smallStore {
		t.save()
	}
	ctx, cancel := context.WithCancel(context.Background())
	r := &reporter{Tracker: t}
	var running sync.WaitGroup
	running.Go(func() { t.saveUntil(ctx.Done()) })
	running.Go(func() { t.followRecalls(ctx) })
	running.Go(func() { r.reportUntil(ctx) })
	return func() {
		cancel()
		running.Wait()
		t.stop(r)
	}
}

func (t *Tracker) saveUntil(stopping <-chan struct{}) {
	latest, rest := time.Now(), time.Duration(0)
	for ticks := time.Tick(tick); ; {
		select {
		case <-stopping:
			return
		case <-ticks:
		}
		began := time.Now()
		if waited := began.Sub(latest); waited >= heartbeat || waited >= rest && t.hasWork() {
			// A small save is mostly a wait for the disk, which is no reason to put off the next.
			if rows := t.save(); rows > batchSize {
				rest = time.Since(began) * saveShare
			} else {
				rest = 0
			}
			latest = began
		}
	}
}

func (t *Tracker) hasWork() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.recent.counts.len > 0 || len(t.recent.changes) > 0 || !t.matched || t.Err() != nil || t.unsaved != nil
}

func (t *Tracker) stop(r *reporter) {
	ctx, cancel := context.WithTimeout(context.Background(), stopWait)
	defer cancel()
	t.verifier.ReturnGrants(ctx)
	for t.save(); t.unsaved != nil && isLocked(t.Err()) && sleep(ctx, tick/10); {
		t.save()
	}
	if t.unsaved != nil {
		t.log.Error("the latest usage is lost, because it could not be saved before stopping")
	}
	if _, err := r.pass(ctx, false); err != nil {
		t.log.Warn("cannot report usage to the fleet; it is kept for the next start", "error", err.Error())
	}
	t.writeMu.Lock()
	defer t.writeMu.Unlock()
	if t.stopped = true; t.writer != nil {
		t.writer.close()
	}
}

// isLocked reports whether err says that another program is writing, which is worth waiting for.
func isLocked(err error) bool {
	const sqliteBusy = 5
	e, ok := errors.AsType[*sqlite.Error](err)
	return ok && e.Code()&0xff == sqliteBusy
}

// write runs one transaction, and opens the database first if that is still to be done.
func (t *Tracker) write(work func(*transaction) error) (err error) {
	t.writeMu.Lock()
	defer t.writeMu.Unlock()
	if t.stopped {
		return errors.New("the tracker has stopped")
	}
	if t.writer == nil {
		t.writer, err = t.open()
	}
	wrote := false // a full disk can still be read
	if err == nil {
		err = t.writer.write(func(tx *transaction) error {
			defer func() { wrote = tx.wrote }()
			return work(tx)
		})
	}

	switch before := t.Err(); {
	case err != nil:
		err = fmt.Errorf("%s: %w", filepath.Join(t.dir, fileName), err)
		t.failure.Store(&err)
		if t.failedWrites.Add(1); before == nil || before.Error() != err.Error() {
			t.log.Error("cannot save usage; tokens with a quota are unavailable", "error", err.Error())
		}
	case before != nil && wrote:
		t.failure.Store(nil)
		t.log.Info("usage is saved again")
	}
	return err
}

// Err says why the latest write failed, or returns nil.
func (t *Tracker) Err() error {
	if err := t.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// FailedWrites returns how many writes have failed.
func (t *Tracker) FailedWrites() uint64 { return t.failedWrites.Load() }
