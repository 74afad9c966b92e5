package fleet

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/leasefile"
)

var errRetired = errors.New("this instance has been retired")

// A mirrorWriter is the instance that writes this host's mirror. The order of its
// steps is what makes a revocation safe; each step's comment says why.
type mirrorWriter struct {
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
func (w *mirrorWriter) step(ctx context.Context) error {
	if w.key == "" {
		if err := w.register(ctx, w.whileJoined); err != nil {
			return err
		}
	}
	file, _ := w.editor.Read() // a missing or bad file is replaced
	onDisk := stateOf(file, w.settings.Fleet)

	// The lease counts from before the read. Counted from any later moment, it
	// could outlast an edit's wait for a host that froze in between.
	began := leasefile.BootTime()
	v, err := w.observeSelf(ctx, newer(w.installed, onDisk))
	if err != nil {
		return err
	}
	next, err := w.fetch(ctx, v)
	if err != nil {
		return err
	}
	err = w.whileJoined(ctx, func() error {
		// A file that looks current is written once all the same, since its
		// writer may have died before it was durable.
		if !onDisk.is(v.head) || w.installed.Mirror != next.Mirror {
			err := w.editor.Install(ctx, func(*shadow.Snapshot) (*shadow.Snapshot, *shadow.Mirror, error) {
				return next.entries, &next.Mirror, nil
			})
			if err != nil {
				return err
			}
			w.installed = next
		}
		return w.renew(v.head, began)
	})
	if err != nil {
		return err
	}
	if err := w.acknowledge(ctx, v); err != nil {
		return err
	}
	return w.removePredecessors(ctx)
}

func (w *mirrorWriter) whileJoined(ctx context.Context, f func() error) error {
	return w.settings.whileCurrent(ctx, w.path, f)
}

// register adds a new instance and retires this machine's earlier ones. It comes
// before the read that the mirror is built from, so that each edit either waits
// for this instance or is seen by it. The write runs inside guard.
func (w *mirrorWriter) register(ctx context.Context, guard func(context.Context, func() error) error) error {
	host := w.host(w.settings.Host)
	for w.key == "" {
		v, err := w.observe(ctx, w.settings.Fleet, state{}, clientv3.OpGet(host, clientv3.WithPrefix()))
		if err != nil {
			return err
		}
		key := host + randomID()
		writes := []clientv3.Op{clientv3.OpPut(key, encode(instance{Member: w.settings.Member, Machine: w.machine}))}
		var earlier []string
		for _, kv := range v.extra.Kvs {
			i := decodeInstance(kv.Value)
			if i.Member != w.settings.Member && w.machine == "" {
				return fmt.Errorf("%w: another machine has the name %s; choose another, or if that machine is gone, run `tokend fleet forget %[2]s`", ErrRefused, w.settings.Host)
			}
			// Another machine under this name, such as a clone, stays listed, so edits wait for both.
			if !i.isOn(w.settings.Member, w.machine) {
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
			response, err := w.txn(ctx, smallRequest, []clientv3.Cmp{untouched}, append(writes, clientv3.OpGet(key)), clientv3.OpGet(key))
			if err == nil && rangeAt(response, len(response.Responses)-1).Count > 0 {
				w.key, w.predecessors, w.removableAt = key, earlier, time.Now()
				if v.Lease > 0 {
					w.removableAt = w.removableAt.Add(outlast(v.Lease))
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
func (w *mirrorWriter) observeSelf(ctx context.Context, base state) (view, error) {
	v, err := w.observe(ctx, w.settings.Fleet, base, clientv3.OpGet(w.key))
	if err == nil && (len(v.extra.Kvs) == 0 || decodeInstance(v.extra.Kvs[0].Value).Retired) {
		w.key = ""
		return v, errRetired
	}
	return v, err
}

// renew writes the lease file, once the mirror is at h. Its floor keeps the
// daemon from answering out of an older mirror that somebody puts back.
func (w *mirrorWriter) renew(h head, began time.Duration) error {
	if h.Lease == 0 {
		return leasefile.Remove(w.path) // an earlier fleet's, or the one that withdraw wrote
	}
	return leasefile.Write(w.path, leasefile.Lease{Fleet: h.Fleet, Floor: h.Sequence, Deadline: began + h.Lease})
}

// acknowledge lets edits up to v's head succeed, and so comes after the mirror
// and the lease file. An idle fleet writes nothing.
func (w *mirrorWriter) acknowledge(ctx context.Context, v view) error {
	own := v.extra.Kvs[0]
	i := decodeInstance(own.Value)
	if i.Applied == v.Sequence {
		return nil
	}
	i.Applied = v.Sequence
	// If the instance has been retired meanwhile, this does nothing and the next step finds out.
	untouched := clientv3.Compare(clientv3.ModRevision(w.key), "=", own.ModRevision)
	_, err := w.txn(ctx, smallRequest, []clientv3.Cmp{untouched}, []clientv3.Op{clientv3.OpPut(w.key, encode(i))})
	return err
}

// removePredecessors ends the wait of every edit that listed them. So it comes
// only after this instance has applied those edits, and after any lease that
// they wrote has ended.
func (w *mirrorWriter) removePredecessors(ctx context.Context) error {
	if time.Now().Before(w.removableAt) {
		return nil
	}
	if err := w.remove(ctx, w.predecessors); err != nil {
		return err
	}
	w.predecessors = nil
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
