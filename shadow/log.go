package shadow

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow/secret"
)

const (
	// largeStore is the number of entries from which the digest takes too long for requests to wait.
	largeStore = 5000
	// loadedInterval is how often a large store's new digest is logged at most.
	loadedInterval = time.Second
)

// logLoaded logs the digest of a new snapshot. For a large store it does so a
// little later, and leaves out the snapshots that have been replaced by then.
func (s *Store) logLoaded(snapshot *Snapshot) {
	write := func(snapshot *Snapshot) {
		s.log.Info("file loaded", "file", s.path, "tokens", snapshot.Len(), "digest", snapshot.Digest())
	}
	switch {
	case !s.logging:
	case snapshot.Len() < largeStore && s.unlogged.Load() == nil:
		write(snapshot)
	case s.unlogged.Swap(snapshot) == nil:
		time.AfterFunc(loadedInterval, func() {
			if snapshot := s.unlogged.Swap(nil); snapshot != nil {
				write(snapshot)
			}
		})
	}
}

// reportChanges tells the listeners and the log of the changes in meaning.
func (s *Store) reportChanges(list []Change) {
	if list = slices.DeleteFunc(list, Change.onlyLayout); len(list) == 0 {
		return
	}
	for _, listener := range s.listeners {
		listener(list)
	}
	for _, c := range list {
		if c.New == nil {
			s.log.Info("token removed", "id", secret.Shorten(c.ID))
			continue
		}
		t := c.New.Token()
		scopes := secret.Redact(strings.Join(t.Scopes, " "))
		if c.Old == nil {
			s.log.Info("token added", "id", secret.Shorten(c.ID), "scopes", scopes)
		} else {
			s.log.Info("token changed", "id", secret.Shorten(c.ID), "fields", strings.Join(c.fields(), ","), "scopes", scopes, "disabled", t.Disabled)
		}
	}
}

// logLocked warns of each entry that is locked in snapshot, unless it was already so in earlier.
func (s *Store) logLocked(earlier, snapshot *Snapshot, added []*chunk) {
	maybeLocked := slices.Collect(maps.Values(snapshot.conflicts))
	for _, r := range added {
		for _, e := range r.summarize().maybeLocked {
			maybeLocked = append(maybeLocked, snapshot.withConflict(e))
		}
	}
	now := time.Now()
	for _, e := range sortedByID(maybeLocked) {
		fault, old := e.Fault(now), earlier.ByID(e.id)
		if fault != nil && (old == nil || old.JSON() != e.JSON() || old.lastingFault() == nil && e.lastingFault() != nil) {
			s.log.Warn("entry locked", "id", secret.Shorten(e.id), "cause", fault.Error())
		}
	}
}

// logHealth records since when the file has been bad, and logs that if it outlasts
// the grace: an editor that rewrites in place makes it bad for a moment on every save.
func (s *Store) logHealth(last, next *loadResult) {
	if next.err == nil {
		if last.err != nil && time.Since(last.badSince) >= badFileGrace {
			s.log.Info("the file is good again", "file", s.path)
		}
		return
	}
	next.badSince = time.Now()
	if last.err != nil {
		next.badSince = last.badSince
		if last.err.Error() == next.err.Error() {
			return
		}
	}
	time.AfterFunc(badFileGrace, func() {
		if r := s.latest.Load(); r.err != nil && r.badSince.Equal(next.badSince) && r.err.Error() == next.err.Error() {
			s.log.Error("bad file; every request is refused as unavailable", "error", r.err.Error())
		}
	})
}

// logLease logs when the lease stops being valid, which err says, and when it is valid again.
func (s *Store) logLease(err error) {
	switch {
	case !s.leaseLapsed.CompareAndSwap(err == nil, err != nil):
	case err != nil:
		s.log.Error("no lease; every request is refused as unavailable", "error", err.Error())
	default:
		s.log.Info("the lease is valid again", "file", s.path)
	}
}
