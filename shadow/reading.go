package shadow

import (
	"crypto/sha256"
	"errors"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A reading is the outcome of reading the file once. It never changes once published.
type reading struct {
	began time.Time

	// stamp and digest are zero if no bytes could be read.
	stamp  stamp
	digest [sha256.Size]byte

	// A stamp alone proves nothing at first. File times move in ticks, and a
	// write sets them before it copies its bytes, so a fresh stamp may yet come
	// to stand for other content. It is settled once a reading that began a
	// whole settling time after stampSeen has found it again. Until then every
	// caller gets a reading of its own, shared with those who came with it.
	stampSeen time.Time
	settled   bool

	err        error
	badSince   time.Time
	mountPoint bool

	// The last good snapshot outlives a bad file, as the base of the next changes.
	good     *Snapshot
	loadedAt time.Time
	reloads  uint64
}

// settlingTime is twice the longest tick of the file's clock.
func (s stamp) settlingTime() time.Duration {
	if s.ctime.Nsec == 0 {
		return 4 * time.Second // a filesystem that counts in ones or twos of seconds
	}
	return 20 * time.Millisecond // a kernel at 100 Hz
}

// covers reports whether the file at path is certain to be what r read.
func (r *reading) covers(path string) bool {
	var st unix.Stat_t
	return r.settled && unix.Stat(path, &st) == nil && stampOf(&st) == r.stamp
}

// outlastsGrace reports whether a bad reading that covers now shows the file bad
// after the grace. A slow one that began within it does not: a rewrite may have
// ended while it was parsing.
func (r *reading) outlastsGrace(now time.Time) bool {
	if !r.settled {
		now = r.began
	}
	return now.Sub(r.badSince) >= badFileGrace
}

// read reads the file and publishes the outcome. The caller holds the turn.
func (s *Store) read() {
	s.begun.Add(1)
	began := time.Now()
	last := s.latest.Load()
	next := &reading{began: began, good: last.good, loadedAt: last.loadedAt, reloads: last.reloads}

	var c content
	f, err := open(s.path)
	if err == nil {
		c, err = examine(f)
	}
	if err == nil {
		next.stamp, next.digest, next.stampSeen = c.stamp, c.digest, time.Now()
		if next.stamp == last.stamp && next.digest == last.digest {
			next.stampSeen = last.stampSeen
			next.settled = began.Sub(next.stampSeen) >= next.stamp.settlingTime()
		}
		if next.digest == last.digest {
			next.err = last.err
		} else {
			next.err = fileError(s.path, s.load(next, c))
		}
		if errors.Is(next.err, errRewritten) {
			next.stamp, next.digest = stamp{}, [sha256.Size]byte{} // that is no verdict on those bytes
		}
	} else {
		next.err = fileError(s.path, err)
	}
	next.mountPoint = f != nil && isMountPoint(f)
	if next.mountPoint && !last.mountPoint {
		s.log.Warn("the file is a mount point and will not see its replacements; mount its directory instead", "file", s.path)
	}

	s.noteHealth(last, next)
	s.latest.Store(next)
	_ = s.hold(f) // closing a file that was only read loses nothing
}

// load parses c into next, and tells the log and the listeners what is new.
func (s *Store) load(next *reading, c content) error {
	earlier := next.good
	if earlier == nil {
		earlier = &Snapshot{}
	} else if earlier.digest == next.digest {
		return nil // mended to what it was
	}
	snapshot, err := c.parse(earlier)
	if err != nil {
		return err
	}
	if snapshot.proxmox && !s.proxmox {
		return ErrProxmox
	}
	s.log.Info("file loaded", "file", s.path, "tokens", snapshot.Len(), "digest", snapshot.Digest())
	if next.good != nil {
		next.reloads++
		s.announce(changes(earlier, snapshot))
	}
	next.good, next.loadedAt = snapshot, time.Now()
	for _, e := range snapshot.entries {
		fault := e.Fault(next.loadedAt)
		if old := earlier.byID[e.id]; fault != nil && (old == nil || old.value != e.value || old.fault == nil && e.fault != nil) {
			s.log.Warn("entry locked", "id", shorten(e.id), "cause", fault.Error())
		}
	}
	return nil
}

func (s *Store) announce(list []Change) {
	if len(list) == 0 {
		return
	}
	for _, listener := range s.listeners {
		listener(list)
	}
	for _, c := range list {
		switch {
		case c.Old == nil:
			s.log.Info("token added", "id", shorten(c.ID), "scopes", c.New.scopes)
		case c.New == nil:
			s.log.Info("token removed", "id", shorten(c.ID))
		default:
			s.log.Info("token changed", "id", shorten(c.ID), "fields", strings.Join(c.fields(), ","),
				"scopes", c.New.scopes, "disabled", c.New.disabled)
		}
	}
}

// noteHealth dates a bad reading, and logs it if it outlasts the grace: an
// editor that rewrites in place makes the file bad for a moment on every save.
func (s *Store) noteHealth(last, next *reading) {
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
