package fleet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/leasefile"
	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// LeaveOptions are the optional settings of [Leave].
type LeaveOptions struct {
	// Force leaves without etcd. The store keeps what it has, and the host stays
	// registered until it joins again or is forgotten.
	Force bool
}

// Leave turns the mirror at path into an ordinary store with the fleet's current
// tokens, and unregisters the host.
func Leave(ctx context.Context, path string, o LeaveOptions) error {
	if o.Force {
		return leaveAlone(ctx, path)
	}
	s, err := loadSettings(path)
	if err != nil {
		return err
	}
	c, err := dial(s.Config)
	if err != nil {
		return err
	}
	defer c.close()
	return c.leave(ctx, path, s)
}

func (c *cluster) leave(ctx context.Context, path string, s settings) error {
	return s.whileCurrent(ctx, path, func() error {
		err := shadow.NewEditor(path).Install(ctx, func(local *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
			_, latest, err := c.latest(ctx, s.Fleet, stateOf(local, s.Fleet))
			return latest.entries, nil, err
		})
		if err != nil {
			return err
		}
		if err := removeFleetFiles(path); err != nil {
			return err
		}
		// Only now, since edits must wait for the host for as long as it has a
		// mirror. And under the file lock, or it could unregister a later join.
		if err := c.unregister(ctx, s); err != nil {
			return fmt.Errorf("this host has left, but is still registered; on another, run `tokend fleet forget %s`: %w", s.Host, err)
		}
		return nil
	})
}

// unregister removes this machine's instances, which must no longer be able to
// serve a mirror.
func (c *cluster) unregister(ctx context.Context, s settings) error {
	response, err := c.read(ctx, clientv3.OpGet(c.host(s.Host), clientv3.WithPrefix()))
	if err != nil {
		return err
	}
	var own []string
	for _, kv := range rangeAt(response, 0).Kvs {
		if decodeInstance(kv.Value).isOn(s.Member, machineID(s.Member)) {
			own = append(own, string(kv.Key))
		}
	}
	return c.remove(ctx, own)
}

// withdraw stops the host from answering, until a sync runs again, and then
// unregisters it.
func withdraw(ctx context.Context, path string) error {
	s, err := loadSettings(path)
	if errors.Is(err, ErrNotJoined) {
		return nil
	}
	if err != nil {
		return err
	}
	c, err := dial(s.Config)
	if err != nil {
		return err
	}
	defer c.close()
	return s.whileCurrent(ctx, path, func() error {
		if err := leasefile.Write(path, leasefile.Lease{Fleet: s.Fleet}); err != nil { // one that has ended
			return err
		}
		// In a fleet without a lease, the daemon looks for a lease file only when it loads the store.
		err := shadow.NewEditor(path).Install(ctx, func(local *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
			if mirror := stateOf(local, s.Fleet); mirror.entries != nil {
				return local, &mirror.Mirror, nil
			}
			return local, nil, nil
		})
		if err != nil {
			return err
		}
		return c.unregister(ctx, s)
	})
}

// leaveAlone also takes a mirror without settings, such as a backup, and a store
// that an interrupted Leave has left with only its lease.
func leaveAlone(ctx context.Context, path string) error {
	if _, err := loadSettings(path); errors.Is(err, ErrNotJoined) {
		local, readErr := shadow.Read(path)
		if readErr != nil {
			return readErr
		}
		if _, isMirror := local.Mirror(); !isMirror && !sidefile.Exists(path, sidefile.Lease) {
			return err
		}
	}
	return lockSettings(ctx, path, func() (*settings, error) {
		err := shadow.NewEditor(path).Install(ctx, func(local *shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
			if local == nil {
				return nil, nil, whyUnusable(path)
			}
			return local, nil, nil
		})
		if err != nil {
			return nil, err
		}
		return nil, removeFleetFiles(path)
	})
}

// removeFleetFiles removes the lease last, so that a host that dies on the way
// does not answer without one while it is still in its fleet.
func removeFleetFiles(path string) error {
	for _, suffix := range []string{sidefile.Settings, sidefile.Lease} {
		if err := removeDurably(sidefile.Path(path, suffix)); err != nil {
			return err
		}
	}
	return nil
}

func removeDurably(file string) error {
	if err := os.Remove(file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent, _ := filepath.Split(file) // unlike Dir, it leaves "link/.." to the kernel
	dir, err := os.Open(parent + ".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
