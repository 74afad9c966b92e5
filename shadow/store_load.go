package shadow

import (
	"bytes"
	"cmp"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// A loadResult is the outcome of reading the file once. It never changes once published.
type loadResult struct {
	began   time.Time
	content content
	file    source
	userCfg *userCfg // nil unless the store follows one

	// At first, an unchanged stat does not prove an unchanged file. File times move in
	// ticks, and a write sets them before it copies its bytes, so the content can still
	// change under a new stat. The stat is settled once a load that began a whole settling
	// time after statSeen has found the same stat and the same bytes, or sooner if it is at
	// rest. Until then every caller waits for a load that began after it arrived.
	statSeen time.Time
	settled  bool

	err       error
	badSince  time.Time
	leasePath string // the file of a fleet host's lease; empty if the store needs none

	// The last good snapshot is kept while the file is bad, to compare the next good one with.
	good     *Snapshot
	loadedAt time.Time
	reloads  uint64
}

// A source is what a load saw of one file.
type source struct {
	path  string
	stat  fileStat // zero if no bytes could be read
	mount *bindMount
}

// A userCfg is Proxmox's user.cfg, and what it made of the secrets beside it.
type userCfg struct {
	source
	data    []byte
	secrets *Snapshot
	merged  *Snapshot
	fault   error
}

// isCurrent reports whether nothing shows a change since the load.
func (s *source) isCurrent() bool {
	stat, err := statPath(s.path)
	return err == nil && stat == s.stat && !s.mount.isReplaced()
}

// checkVisible fails if a change to f, which is open at the source's path, could go unseen.
func (s *source) checkVisible(f *os.File, allowRemote bool) (err error) {
	if s.mount, err = mountOf(f, s.mount); err != nil {
		return err
	}
	if s.mount.isReplaced() {
		return errMountReplaced
	}
	if allowRemote {
		return nil
	}
	return refuseRemote(s.path)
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

// isCurrent reports whether the files are certain to be what r read.
func (r *loadResult) isCurrent() bool {
	return r.settled && r.file.isCurrent() && (r.userCfg == nil || r.userCfg.isCurrent())
}

// readsAs reports whether r found the same stats and bytes as last.
func (r *loadResult) readsAs(last *loadResult) bool {
	return !last.statSeen.IsZero() && r.file.stat == last.file.stat && r.content == last.content &&
		(r.userCfg == nil || r.userCfg.stat == last.userCfg.stat && bytes.Equal(r.userCfg.data, last.userCfg.data))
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
	next := &loadResult{
		began: time.Now(), content: last.content, file: source{path: s.path, mount: last.file.mount},
		userCfg: last.userCfg, good: last.good, loadedAt: last.loadedAt, reloads: last.reloads,
	}
	tick := fileClock()
	f, err := open(s.path)
	if err == nil {
		err = next.file.checkVisible(f, s.options.AllowRemoteFS)
	}
	if err == nil {
		next.content, next.file.stat, err = readFile(f, last.content)
	}
	if err = fileError(s.path, err); err == nil && next.userCfg != nil {
		err = s.readUserCfg(next)
	}
	if err == nil {
		next.statSeen = time.Now()
		if next.readsAs(last) {
			next.statSeen = last.statSeen
			isSettled := func(stat fileStat) bool {
				return next.began.Sub(next.statSeen) >= stat.settlingTime() || stat.isAtRest(next.began, tick)
			}
			next.settled = isSettled(next.file.stat) && (next.userCfg == nil || isSettled(next.userCfg.stat))
		}
	}
	var snapshot *Snapshot
	if err == nil {
		snapshot, err = s.snapshotOf(next)
	}
	if next.err = err; err == nil {
		s.accept(next, snapshot)
		if snapshot.mirror.Lease > 0 || sidefile.Exists(s.path, sidefile.Lease) {
			next.leasePath = sidefile.Path(s.path, sidefile.Lease)
		}
	}
	s.noteHealth(last, next)
	s.latest.Store(next)
	s.hold(f, next.file.stat.inode != last.file.stat.inode, next.settled)
}

// readUserCfg replaces r's userCfg with what the file holds now. Its error is about
// the file and not about its bytes.
func (s *Store) readUserCfg(r *loadResult) error {
	last, cfg := r.userCfg, new(*r.userCfg)
	r.userCfg = cfg
	f, err := open(cfg.path)
	if err != nil {
		return fileError(cfg.path, err)
	}
	s.closeLater(s.userCfgFile)
	s.userCfgFile = f
	if err = cfg.checkVisible(f, s.options.AllowRemoteFS); err == nil {
		cfg.stat, cfg.data, err = readWhole(f)
	}
	if err != nil {
		cfg.secrets = nil
		return fileError(cfg.path, err)
	}
	if cfg.secrets = r.content.snapshot; cfg.secrets != last.secrets || !bytes.Equal(cfg.data, last.data) {
		cfg.merged, cfg.fault = s.options.ApplyUserCfg(cfg.secrets, cfg.data)
	}
	return nil
}

// snapshotOf returns the snapshot to answer from, or what is wrong with the bytes that r read.
func (s *Store) snapshotOf(r *loadResult) (*Snapshot, error) {
	switch {
	case r.content.fault != nil:
		return nil, fileError(s.path, r.content.fault)
	case r.userCfg != nil:
		return r.userCfg.merged, fileError(s.path, r.userCfg.fault)
	case r.content.snapshot.proxmox && !s.options.ProxmoxSecretsOnly:
		return nil, fileError(s.path, ErrProxmox)
	}
	return r.content.snapshot, nil
}

// accept makes snapshot the good one, and tells the listeners and the log what is new in it.
func (s *Store) accept(next *loadResult, snapshot *Snapshot) {
	if snapshot == next.good {
		return
	}
	earlier := cmp.Or(next.good, &Snapshot{})
	_, added := differingChunks(earlier.chunks, snapshot.chunks)
	forEachChunk(added, func(ch *chunk) { ch.summarize() })
	s.logLoaded(snapshot)
	if next.good != nil {
		next.reloads++
		s.reportChanges(Changes(earlier, snapshot))
	}
	next.good, next.loadedAt = snapshot, time.Now()
	s.logLocked(earlier, snapshot, added)
}

// hold keeps f, which may be nil, open in place of the file that was held before.
//
// The last close of a large file that has been replaced frees its blocks, which
// is slow. So it is put off until no caller waits for a load, and is done in the background.
func (s *Store) hold(f *os.File, replaced, settled bool) {
	if replaced {
		s.file, s.replacedFile = s.replacedFile, s.file
	}
	s.closeLater(s.file)
	if s.file = f; settled {
		s.closeLater(s.replacedFile)
		s.replacedFile = nil
	}
}

func (s *Store) closeLater(f *os.File) {
	if f != nil {
		s.closing.Go(func() { f.Close() }) // closing a file that was only read loses nothing
	}
}
