package shadow

import (
	"cmp"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/shadow/internal/sidefile"
	"github.com/tokend/tokend/shadow/secret"
)

// A loadResult is the outcome of reading the file once. It never changes once published.
type loadResult struct {
	began   time.Time
	content content
	stat    fileStat // zero if no bytes could be read

	// At first, an unchanged stat does not prove an unchanged file. File times move in
	// ticks, and a write sets them before it copies its bytes, so the content can still
	// change under a new stat. The stat is settled once a load that began a whole settling
	// time after statSeen has found the same stat and the same bytes, or sooner if it is at
	// rest. Until then every caller waits for a load that began after it arrived.
	statSeen time.Time
	settled  bool

	err        error
	badSince   time.Time
	mountPoint bool
	leasePath  string // the file of a fleet host's lease; empty if the store needs none

	// The last good snapshot is kept while the file is bad, to compare the next good one with.
	good     *Snapshot
	loadedAt time.Time
	reloads  uint64
}

// settlingTime is twice the longest tick of the file's clock.
func (s fileStat) settlingTime() time.Duration {
	if s.ctime.Nsec == 0 {
		return 4 * time.Second // a filesystem that counts in ones or twos of seconds
	}
	return 20 * time.Millisecond // a kernel at 100 Hz
}

// isAtRest lets a stat settle sooner, for a load that began at that time and
// that tick of the file clock. It holds for a large file that was written, synced
// and renamed, where each further load would keep requests waiting.
func (s fileStat) isAtRest(began time.Time, tick unix.Timespec) bool {
	// A later change gets another ctime, if the filesystem keeps nanoseconds.
	nextChangeShows := s.ctime.Nsec%1000 != 0 && tick.Nano() > s.ctime.Nano()
	// A write that is still copying has set the mtime, up to one tick early.
	lastWriteEnded := began.Sub(time.Unix(s.mtime.Unix())) >= s.settlingTime()*3/2
	return nextChangeShows && lastWriteEnded
}

// fileClock reads the clock from which the kernel takes file times. It is zero if that fails.
func fileClock() (tick unix.Timespec) {
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &tick)
	return tick
}

// isCurrent reports whether the file at path is certain to be what r read.
func (r *loadResult) isCurrent(path string) bool {
	var st unix.Stat_t
	return r.settled && unix.Stat(path, &st) == nil && fileStatOf(&st) == r.stat
}

// outlastsGrace reports whether r, which is current and found the file bad, shows
// that it is still bad after the grace. A slow load that began within the grace
// does not: a rewrite may have ended while it was parsing.
func (r *loadResult) outlastsGrace(now time.Time) bool {
	if !r.settled {
		now = r.began
	}
	return now.Sub(r.badSince) >= badFileGrace
}

// load reads the file and publishes the result. The caller holds the reload lock.
func (s *Store) load() {
	s.loadsBegun.Add(1)
	last := s.latest.Load()
	next := &loadResult{began: time.Now(), content: last.content, good: last.good, loadedAt: last.loadedAt, reloads: last.reloads}

	tick := fileClock()
	f, err := open(s.path)
	if err == nil {
		next.content, next.stat, err = readFile(f, last.content)
	}
	if err == nil {
		next.statSeen = time.Now()
		if next.stat == last.stat && next.content == last.content {
			next.statSeen = last.statSeen
			next.settled = next.began.Sub(next.statSeen) >= next.stat.settlingTime() || next.stat.isAtRest(next.began, tick)
		}
		err = s.acceptSnapshot(next)
	}
	next.err = fileError(s.path, err)
	if err == nil && (next.good.mirror.Lease > 0 || sidefile.Exists(s.path, sidefile.Lease)) {
		next.leasePath = sidefile.Path(s.path, sidefile.Lease)
	}
	next.mountPoint = f != nil && isMountPoint(f)
	if next.mountPoint && !last.mountPoint {
		s.log.Warn("the file is a mount point and will not see its replacements; mount its directory instead", "file", s.path)
	}

	s.logHealth(last, next)
	s.latest.Store(next)
	s.hold(f, next.stat.inode != last.stat.inode, next.settled)
}

// acceptSnapshot makes the snapshot that was just read the good one, and tells the
// listeners and the log what is new in it.
func (s *Store) acceptSnapshot(next *loadResult) error {
	snapshot, earlier := next.content.snapshot, cmp.Or(next.good, &Snapshot{})
	switch {
	case next.content.fault != nil:
		return next.content.fault
	case snapshot.proxmox && !s.proxmox:
		return ErrProxmox
	case snapshot == next.good:
		return nil
	}
	_, added := differingChunks(earlier.chunks, snapshot.chunks)
	forEachChunk(added, func(r *chunk) { r.summarize() })
	s.logLoaded(snapshot)
	if next.good != nil {
		next.reloads++
		s.reportChanges(Changes(earlier, snapshot))
	}
	next.good, next.loadedAt = snapshot, time.Now()
	s.logLocked(earlier, snapshot, added)
	return nil
}

// hold keeps f, which may be nil, open in place of the file that was held before.
//
// The last close of a large file that has been replaced frees its blocks, which
// is slow. So it is put off until no caller waits for a load, and is done in the background.
func (s *Store) hold(f *os.File, replaced, settled bool) {
	closeLater := func(f *os.File) {
		if f != nil {
			s.closing.Go(func() { f.Close() }) // closing a file that was only read loses nothing
		}
	}
	if replaced {
		s.file, s.replacedFile = s.replacedFile, s.file
	}
	closeLater(s.file)
	if s.file = f; settled {
		closeLater(s.replacedFile)
		s.replacedFile = nil
	}
}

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
			s.log.Info("token changed", "id", secret.Shorten(c.ID), "fields", strings.Join(c.Fields(), ","), "scopes", scopes, "disabled", t.Disabled)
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
