package fleet

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
)

var errRetired = errors.New("this instance has been retired")

// A replica is the instance that writes this host's mirror. The order of its
// steps is what makes a revocation safe; each step's comment says why.
type replica struct {
	*cluster
	settings settings
	path     string
	editor   *shadow.Editor
	machine  string // empty for a join

	key       string // in etcd; empty until it is registered
	installed state  // what this process last made durable

	predecessors []string // keys of this host's earlier instances, which it has retired
	removableAt  time.Time
}

// step brings the host to the current head, once.
func (r *replica) step(ctx context.Context) error {
	if r.key == "" {
		if err := r.register(ctx, r.whileJoined); err != nil {
			return err
		}
	}
	file, _ := r.editor.Read() // a missing or bad file is replaced
	onDisk := stateOf(file, r.settings.Fleet)

	// The lease counts from before the read. Counted from any later moment, it
	// could outlast an edit's wait for a host that froze in between.
	began := shadow.BootTime()
	v, err := r.observeSelf(ctx, newer(r.installed, onDisk))
	if err != nil {
		return err
	}
	next, err := r.fetch(ctx, v)
	if err != nil {
		return err
	}
	err = r.whileJoined(ctx, func() error {
		// A file that looks current is written once all the same, since its
		// writer may have died before it was durable.
		if !onDisk.is(v.head) || r.installed.Mirror != next.Mirror {
			err := r.editor.Install(ctx, func(*shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
				return next.entries, &next.Mirror, nil
			})
			if err != nil {
				return err
			}
			r.installed = next
		}
		return r.renew(v.head, began)
	})
	if err != nil {
		return err
	}
	if err := r.acknowledge(ctx, v); err != nil {
		return err
	}
	return r.removePredecessors(ctx)
}

func (r *replica) whileJoined(ctx context.Context, f func() error) error {
	return r.settings.whileCurrent(ctx, r.path, f)
}

// register adds a new instance and retires this machine's earlier ones. It comes
// before the read that the mirror is built from, so that each edit either waits
// for this instance or is seen by it. The write runs inside guard.
func (r *replica) register(ctx context.Context, guard func(context.Context, func() error) error) error {
	host := r.host(r.settings.Host)
	for r.key == "" {
		v, err := r.observe(ctx, r.settings.Fleet, state{}, clientv3.OpGet(host, clientv3.WithPrefix()))
		if err != nil {
			return err
		}
		key := host + randomID()
		writes := []clientv3.Op{clientv3.OpPut(key, encode(instance{Member: r.settings.Member, Machine: r.machine}))}
		var earlier []string
		for _, kv := range v.extra.Kvs {
			i := decodeInstance(kv.Value)
			if i.Member != r.settings.Member && r.machine == "" {
				return fmt.Errorf("%w: another machine has the name %s; choose another, or if that machine is gone, run `tokend fleet forget %[2]s`", ErrRefused, r.settings.Host)
			}
			// Another machine under this name, such as a clone, stays listed, so edits wait for both.
			if !i.isOn(r.settings.Member, r.machine) {
				continue
			}
			earlier = append(earlier, string(kv.Key))
			if !i.Retired {
				i.Retired = true
				writes = append(writes, clientv3.OpPut(string(kv.Key), encode(i)))
			}
		}
		untouched := clientv3.Compare(clientv3.ModRevision(host), "<", v.revision+1).WithPrefix()
		err = guard(ctx, func() error {
			response, err := r.txn(ctx, smallRequest, []clientv3.Cmp{untouched}, append(writes, clientv3.OpGet(key)), clientv3.OpGet(key))
			if err == nil && rangeAt(response, len(response.Responses)-1).Count > 0 {
				r.key, r.predecessors, r.removableAt = key, earlier, time.Now()
				if v.Lease > 0 {
					r.removableAt = r.removableAt.Add(outlast(v.Lease))
				}
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// observeSelf reads the head together with the instance's own key. Edits may
// stop waiting for an instance that is retired, so it must not renew the lease.
func (r *replica) observeSelf(ctx context.Context, base state) (view, error) {
	v, err := r.observe(ctx, r.settings.Fleet, base, clientv3.OpGet(r.key))
	if err == nil && (len(v.extra.Kvs) == 0 || decodeInstance(v.extra.Kvs[0].Value).Retired) {
		r.key = ""
		return v, errRetired
	}
	return v, err
}

// renew writes the lease file, once the mirror is at h. Its floor keeps the
// daemon from answering out of an older mirror that somebody puts back.
func (r *replica) renew(h head, began time.Duration) error {
	if h.Lease == 0 {
		return shadow.RemoveLease(r.path) // an earlier fleet's, or the one that withdraw wrote
	}
	return shadow.WriteLease(r.path, shadow.Lease{Fleet: h.Fleet, Floor: h.Sequence, Deadline: began + h.Lease})
}

// acknowledge lets edits up to v's head succeed, and so comes after the mirror
// and the lease file. An idle fleet writes nothing.
func (r *replica) acknowledge(ctx context.Context, v view) error {
	own := v.extra.Kvs[0]
	i := decodeInstance(own.Value)
	if i.Applied == v.Sequence {
		return nil
	}
	i.Applied = v.Sequence
	// If the instance has been retired meanwhile, this does nothing and the next step finds out.
	untouched := clientv3.Compare(clientv3.ModRevision(r.key), "=", own.ModRevision)
	_, err := r.txn(ctx, smallRequest, []clientv3.Cmp{untouched}, []clientv3.Op{clientv3.OpPut(r.key, encode(i))})
	return err
}

// removePredecessors ends the wait of every edit that listed them. So it comes
// only after this instance has applied those edits, and after any lease that
// they wrote has ended.
func (r *replica) removePredecessors(ctx context.Context) error {
	if time.Now().Before(r.removableAt) {
		return nil
	}
	if err := r.remove(ctx, r.predecessors); err != nil {
		return err
	}
	r.predecessors = nil
	return nil
}

func (c *cluster) remove(ctx context.Context, instances []string) error {
	for _, key := range instances {
		if _, err := c.do(ctx, smallRequest, clientv3.OpDelete(key)); err != nil {
			return err
		}
	}
	return nil
}
