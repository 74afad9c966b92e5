package fleet

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
	"github.com/tokend/tokend/shadow/internal/leasefile"
	"github.com/tokend/tokend/shadow/secret"
)

var (
	// ErrRefused reports a change of membership that would lose tokens, revocations
	// or hosts, or that names a host which the fleet does not have.
	ErrRefused = errors.New("refused")
	// ErrLocalTokens is the refusal that [JoinOptions.DiscardLocal] overrides.
	ErrLocalTokens = fmt.Errorf("%w", ErrRefused)
	// ErrNotClosed is the refusal that [InitOptions.Force] overrides.
	ErrNotClosed = fmt.Errorf("%w: cannot close the fleet that this host is in", ErrRefused)
)

// JoinOptions are the optional settings of [Join].
type JoinOptions struct {
	// DiscardLocal replaces the store even if it holds tokens that the fleet
	// lacks or holds differently.
	DiscardLocal bool
	// Spent is as in [InitOptions].
	Spent func() ([]Spending, error)
}

// Join registers this host, and makes the store at path a mirror of the fleet.
// The store need not exist. Joining again is harmless, and saves the new config.
// It refuses a fleet that holds a token which the host's history has revoked.
func Join(ctx context.Context, path string, config Config, o JoinOptions) (warnings []string, err error) {
	var own []history.Line
	err = enter(ctx, path, config, func(c *cluster, local *shadow.Snapshot) (state, error) {
		v, err := c.observe(ctx, "", state{})
		if err != nil {
			return state{}, err
		}
		// A host must be able to join while a member is down.
		if warnings, err = c.checkMembers(ctx, v.Lease, 1); err != nil {
			return state{}, err
		}
		base := stateOf(local, v.Fleet)
		v, s, err := c.latest(ctx, v.Fleet, base, clientv3.OpGet(c.origin()))
		if err != nil || base.entries != nil { // what an older mirror of this fleet loses, the fleet has revoked
			return s, err
		}
		var from origin
		if kvs := v.extra[1]; len(kvs) > 0 && json.Unmarshal(kvs[0].Value, &from) != nil {
			return s, fmt.Errorf("%s holds something at %s that tokend did not write", c.name, c.origin())
		}
		old := stateOf(local, from.Fleet)
		if err := from.checkIncludes(old); err != nil {
			return s, err
		}
		if err := c.checkNoneRevoked(ctx, path, local, s); err != nil {
			return s, err
		}
		if own, err = (history.File{Store: path}).OwnEnds(maxCarried); err != nil {
			return s, err
		}
		if o.DiscardLocal || old.entries != nil { // as above, for an older mirror of the fleet before
			return s, nil
		}
		return s, checkNothingLost(path, local, s.entries)
	})
	if err == nil {
		warnings = slices.Concat(warnings, carryIn(ctx, path, o.Spent), mergeHistory(ctx, path, own))
	}
	return warnings, err
}

// checkIncludes refuses a mirror of the fleet before that has edits which came after o.
func (o origin) checkIncludes(old state) error {
	if old.entries == nil || old.Sequence < o.Sequence || old.Nonce == o.Nonce {
		return nil
	}
	return fmt.Errorf("%w: that fleet was started from edit number %d of this host's fleet, "+
		"and lacks this host's edit number %d, which may be a revocation; "+
		"run `tokend fleet init` with a new prefix here, and join the other hosts to that",
		ErrRefused, o.Sequence, old.Sequence)
}

// enter makes the store a mirror of the fleet whose state prepare returns. The
// store stays under its flock from before prepare, so no local edit is lost.
func enter(ctx context.Context, path string, config Config,
	prepare func(c *cluster, local *shadow.Snapshot) (state, error),
) error {
	if err := config.Check(); err != nil {
		return err
	}
	config, err := config.absolute()
	if err != nil {
		return err
	}
	err = cmp.Or(checkHidden("key", config.Key, path), checkHidden("password", config.PasswordFile, path))
	if err != nil {
		return err
	}
	c, err := dial(config)
	if err != nil {
		return err
	}
	defer c.close()
	w := &mirrorWriter{session: session{cluster: c}, path: path, editor: shadow.NewEditor(path)}
	w.settings = settings{Version: settingsVersion, Config: config, Joined: randomID()}
	var v view
	var own *mvccpb.KeyValue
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
			if v, own, err = w.observeSelf(ctx, s); err != nil {
				return nil, nil, err
			}
			s, err = c.fetch(ctx, v)
			return s.entries, &s.Mirror, err
		})
		if err != nil {
			return nil, err
		}
		os.Remove(KeptUsagePath(path)) // the fleet has the usage from now on, and a later leave replaces the file
		return &w.settings, w.renew(v.head, began)
	})
	if err != nil {
		return err
	}
	if err := w.acknowledge(ctx, own, v.Sequence, 0); err != nil {
		return err
	}
	// The sync of the fleet before can write no more, so no lease is left to wait for.
	if err := w.remove(ctx, w.expected(config.Host, w.settings.Member)); err != nil {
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
	if local == nil {
		if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
			return nil
		}
		return fmt.Errorf("%w: %v", ErrLocalTokens, whyUnusable(path))
	}
	var lost []string
	for _, change := range shadow.Changes(local, fleet) {
		if change.Old != nil {
			lost = append(lost, change.ID)
		}
	}
	if len(lost) > 0 {
		return fmt.Errorf("%w: the fleet lacks, or holds differently, %d of the tokens in %s, such as %s",
			ErrLocalTokens, len(lost), path, secret.Quote(lost[0]))
	}
	return nil
}
