package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/sidefile"
)

const (
	// pollEvery is the longest that Sync goes without reading the head. With a
	// lease it is a third of that, if that is shorter.
	pollEvery    = 3 * time.Second
	failurePause = 500 * time.Millisecond
)

// SyncOptions are the optional settings of [Sync].
type SyncOptions struct {
	Logger *slog.Logger // nil for none
	// Report, if set, is called after each attempt to reach the fleet's head,
	// with the mirror's sequence number and the reason if the attempt failed.
	Report func(sequence uint64, err error)
	// UnregisterOnExit is for a host that does not come back, such as a pod. When
	// ctx ends, the host stops answering and edits stop waiting for it.
	UnregisterOnExit bool
}

// Sync keeps the mirror at path current until ctx ends. It fails at once if the
// host is in no fleet, or if another Sync has the store. Any later failure
// leaves the mirror as it is and the lease unrenewed, and is tried again. It
// follows the host through a [Leave] or [Join].
func Sync(ctx context.Context, path string, o SyncOptions) error {
	if _, err := loadSettings(path); err != nil {
		return err
	}
	lock := flock.New(sidefile.Path(path, sidefile.SyncLock), flock.SetFlag(os.O_CREATE|os.O_RDONLY|syscall.O_NOFOLLOW|syscall.O_NONBLOCK))
	if locked, err := lock.TryLock(); !locked {
		return cmp.Or(err, fmt.Errorf("another sync is running for %s", path))
	}
	defer lock.Close()

	p := progress{SyncOptions: o}
	p.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	for ctx.Err() == nil {
		if err := follow(ctx, path, &p); ctx.Err() == nil && !errors.Is(err, errSettingsChanged) {
			p.report(p.sequence, err)
		}
		_ = sleep(ctx, failurePause)
	}
	if o.UnregisterOnExit {
		return withdraw(context.WithoutCancel(ctx), path)
	}
	return nil
}

// follow runs one mirrorWriter until ctx ends or the settings change.
func follow(ctx context.Context, path string, p *progress) error {
	s, err := loadSettings(path)
	if err != nil {
		return err
	}
	c, err := dial(s.Config)
	if err != nil {
		return err
	}
	defer c.close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	moved := make(chan struct{}, 1)
	go c.watchHead(ctx, moved)

	w := &mirrorWriter{cluster: c, settings: s, path: path, editor: shadow.NewEditor(path), machine: machineID(s.Member)}
	for {
		if err := s.checkCurrent(path); err != nil {
			return err
		}
		began := time.Now()
		err := w.step(ctx)
		pause := pollEvery
		switch {
		case ctx.Err() != nil, errors.Is(err, errSettingsChanged):
			return err
		case errors.Is(err, errRetired):
			p.Logger.Warn("this host was forgotten, or another sync has its name; registering again", "host", s.Host)
			pause = failurePause
		case errors.Is(err, rpctypes.ErrCompacted):
			pause = 0
		case err != nil:
			p.report(w.installed.Sequence, err)
			began, pause = time.Now(), failurePause
		default:
			p.report(w.installed.Sequence, nil)
			if lease := w.installed.Lease; lease > 0 {
				pause = min(pause, lease/3)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-moved:
		case <-time.After(time.Until(began.Add(pause))):
		}
	}
}

// watchHead signals that the head may have moved. Nothing else is taken from a
// watch, which can be late, silent or incomplete.
func (c *cluster) watchHead(ctx context.Context, moved chan<- struct{}) {
	for {
		for response := range c.client.Watch(clientv3.WithRequireLeader(ctx), c.head(), clientv3.WithCreatedNotify()) {
			if response.Err() == nil {
				select {
				case moved <- struct{}{}:
				default:
				}
			}
		}
		if sleep(ctx, failurePause) != nil {
			return
		}
	}
}

// machineID differs between machines that were cloned from one disk, provided
// that each got its own /etc/machine-id. That id is confidential, so it is hashed.
func machineID(member string) string {
	id, _ := os.ReadFile("/etc/machine-id") // a container has none
	return fmt.Sprintf("%.16x", sha256.Sum256(append(id, member...)))
}

// progress reports every attempt, and logs those that differ from the last.
type progress struct {
	SyncOptions
	sequence uint64
	failure  string
}

func (p *progress) report(sequence uint64, err error) {
	failure := ""
	if err != nil {
		failure = err.Error()
	}
	switch {
	case err != nil && failure != p.failure:
		p.Logger.Error("cannot bring the mirror up to date", "error", failure)
	case err == nil && (p.failure != "" || sequence != p.sequence):
		p.Logger.Info("the mirror is current", "sequence", sequence)
	}
	p.sequence, p.failure = sequence, failure
	if p.Report != nil {
		p.Report(sequence, err)
	}
}
