package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/leasefile"
)

// MinLease is the shortest lease. A shorter one would end during an election in etcd.
const MinLease = 5 * time.Second

// ErrRefused reports a change of membership that would lose tokens or hosts, or
// that names a host which the fleet does not have.
var ErrRefused = errors.New("refused")

// InitOptions are the optional settings of [Init].
type InitOptions struct {
	// Lease is how long a host goes on answering after it last reached etcd: zero
	// for no limit, or at least MinLease.
	Lease time.Duration
}

// Init copies the store at path into a new fleet, and joins it. The store may be
// a mirror of a fleet that was lost.
func Init(ctx context.Context, path string, config Config, o InitOptions) (warnings []string, err error) {
	if o.Lease != 0 && o.Lease < MinLease {
		return nil, fmt.Errorf("a lease must be at least %v", MinLease)
	}
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	err = enter(ctx, path, config, func(c *cluster, local *shadow.Snapshot) (state, error) {
		if local == nil {
			return state{}, whyUnusable(path)
		}
		if _, err := c.observe(ctx, "", state{}); err != nil && !errors.Is(err, errNoFleet) {
			return state{}, err
		}
		if warnings, err = c.checkMembers(ctx, o.Lease); err != nil {
			return state{}, err
		}
		return c.create(ctx, local, o.Lease)
	})
	return warnings, err
}

// JoinOptions are the optional settings of [Join].
type JoinOptions struct {
	// DiscardLocal replaces the store even if it holds tokens that the fleet
	// lacks or holds differently.
	DiscardLocal bool
}

// Join registers this host, and makes the store at path a mirror of the fleet.
// The store need not exist. Joining again is harmless, and saves the new config.
func Join(ctx context.Context, path string, config Config, o JoinOptions) (warnings []string, err error) {
	err = enter(ctx, path, config, func(c *cluster, local *shadow.Snapshot) (state, error) {
		v, err := c.observe(ctx, "", state{})
		if err != nil {
			return state{}, err
		}
		if warnings, err = c.checkMembers(ctx, v.Lease); err != nil {
			return state{}, err
		}
		if o.DiscardLocal {
			_, s, err := c.latest(ctx, v.Fleet, state{})
			return s, err
		}
		base := stateOf(local, v.Fleet)
		_, s, err := c.latest(ctx, v.Fleet, base)
		if err != nil || base.entries != nil { // what an older mirror of this fleet loses, the fleet has revoked
			return s, err
		}
		return s, checkNothingLost(path, local, s.entries)
	})
	return warnings, err
}

// enter makes the store a mirror of the fleet whose state prepare returns. The
// store stays under its file lock from before prepare, so no local edit is lost.
func enter(ctx context.Context, path string, config Config, prepare func(c *cluster, local *shadow.Snapshot) (state, error)) error {
	if err := config.Check(); err != nil {
		return err
	}
	config, err := config.absolute()
	if err != nil {
		return err
	}
	if err := config.checkKeyAccess(path); err != nil {
		return err
	}
	c, err := dial(config)
	if err != nil {
		return err
	}
	defer c.close()
	w := &mirrorWriter{cluster: c, path: path, editor: shadow.NewEditor(path)}
	w.settings = settings{Version: settingsVersion, Config: config, Joined: randomID()}
	var v view
	var began time.Duration
	err = lockSettings(ctx, path, func() (*settings, error) {
		err := w.editor.Install(ctx, func(local *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
			s, err := prepare(c, local)
			if err != nil {
				return nil, nil, err
			}
			w.settings.Fleet = s.Fleet
			if w.settings.Member, err = memberID(ctx, path); err != nil {
				return nil, nil, err
			}
			// From here on these are the steps of a mirrorWriter, under locks that are held already.
			if err := w.register(ctx, func(_ context.Context, write func() error) error { return write() }); err != nil {
				return nil, nil, err
			}
			began = leasefile.BootTime()
			if v, err = w.observeSelf(ctx, s); err != nil {
				return nil, nil, err
			}
			s, err = c.fetch(ctx, v)
			return s.entries, &s.Mirror, err
		})
		if err != nil {
			return nil, err
		}
		return &w.settings, w.renew(v.head, began)
	})
	if err != nil {
		return err
	}
	if err := w.acknowledge(ctx, v); err != nil {
		return err
	}
	return w.removePredecessors(ctx)
}

// whyUnusable explains a store that was missing or bad a moment ago.
func whyUnusable(path string) error {
	_, err := shadow.Read(path)
	return cmp.Or(err, fmt.Errorf("%s: %w", path, lockfile.ErrChanged))
}

// checkNothingLost refuses to replace local if it has an entry that fleet does
// not have in the same form. A nil local is a missing or a bad file.
func checkNothingLost(path string, local, fleet *shadow.Snapshot) error {
	const advice = "--discard-local replaces it anyway"
	if local == nil {
		if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
			return nil
		}
		return fmt.Errorf("%w: %v; %s", ErrRefused, whyUnusable(path), advice)
	}
	var lost []string
	for _, change := range shadow.Changes(local, fleet) {
		if change.Old != nil {
			lost = append(lost, change.ID)
		}
	}
	if len(lost) > 0 {
		return fmt.Errorf("%w: the fleet lacks, or holds differently, %d of the tokens in %s, such as %s; %s",
			ErrRefused, len(lost), path, shadow.Quote(lost[0]), advice)
	}
	return nil
}
