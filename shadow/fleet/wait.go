package fleet

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	defaultWait = 10 * time.Second // without a lease
	addOnlyWait = 2 * time.Second
	// relistEvery is how soon a wait gets past a watch that has gone silent.
	relistEvery = time.Second
)

// A receipt says who must still acknowledge a head.
type receipt struct {
	head
	instances []*mvccpb.KeyValue // listed when the head was stored, or later
	revision  int64              // of that list
	replied   time.Time          // no earlier than when the head was stored
}

// receipt is for a view whose first extra is the instances.
func (v view) receipt() receipt { return receipt{v.head, v.extra[0], v.revision, time.Now()} }

// A waiter follows the instances that have yet to acknowledge one head.
type waiter struct {
	*cluster
	awaited head
	pending map[string]instance // by key
	listed  int64               // the revision of the last list, or zero if that failed
	lost    bool                // etcd no longer has the head, so no lease vouches for it
}

// await returns the hosts that may still serve something older than r's head,
// once there is none or limit has passed. A zero limit is the default.
//
// An instance is done when it has acknowledged the head or has been removed.
// One that registers after r was made reads the head after that, and so is safe.
func (s session) await(ctx context.Context, r receipt, limit time.Duration, addOnly bool) []string {
	leasesEnd := r.replied.Add(outlast(r.Lease))
	deadline := r.replied.Add(limit)
	switch {
	case r.Lease > 0 && (limit == 0 || deadline.After(leasesEnd)):
		deadline = leasesEnd
	case limit == 0:
		deadline = r.replied.Add(defaultWait)
	}
	if soon := r.replied.Add(addOnlyWait); addOnly && soon.Before(deadline) {
		deadline = soon
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()

	w := waiter{cluster: s.cluster, awaited: r.head, pending: behind(r.instances, r.Sequence), listed: r.revision}
	for len(w.pending) > 0 && ctx.Err() == nil {
		if w.watch(ctx); len(w.pending) > 0 {
			w.relist(ctx)
		}
	}
	leasesEnded := r.Lease > 0 && !time.Now().Before(leasesEnd) && !w.lost
	var hosts []string
	for key, i := range w.pending {
		// An expected host does not answer under this fleet's lease. One that is
		// ahead will start the next fleet, from a mirror that lacks this edit.
		if !leasesEnded || i.Expected || i.Ahead > 0 {
			hosts = append(hosts, s.hostOf(key))
		}
	}
	// The host that edits is evidently not gone, even if it has been forgotten.
	// With a lease it has stopped answering; without one, nothing vouches for it.
	isSelf := func(kv *mvccpb.KeyValue) bool { return s.hostOf(string(kv.Key)) == s.settings.Host }
	if r.Lease == 0 && !slices.ContainsFunc(r.instances, isSelf) {
		hosts = append(hosts, s.settings.Host)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// behind returns the instances, retired or not, that have not applied that sequence number.
func behind(instances []*mvccpb.KeyValue, sequence uint64) map[string]instance {
	found := make(map[string]instance)
	for _, kv := range instances {
		if i := decodeInstance(kv.Value); i.Applied < sequence {
			found[string(kv.Key)] = i
		}
	}
	return found
}

// relist drops the instances that are done, and adds any that is ahead of etcd.
func (w *waiter) relist(ctx context.Context) {
	// If etcd has lost the head, a host that is not listed may not be gone.
	v, err := w.observe(ctx, w.awaited.Fleet, state{Mirror: w.awaited.mirror()}, getAll(w.hosts()))
	if w.listed = v.revision; err != nil {
		w.lost = w.lost || errors.Is(err, errRestored) || errors.Is(err, errNoFleet) || errors.Is(err, errOtherFleet)
		return
	}
	still := behind(v.extra[0], w.awaited.Sequence)
	maps.DeleteFunc(still, func(key string, i instance) bool {
		_, pending := w.pending[key]
		return !pending && i.Ahead == 0
	})
	w.pending = still
}

// watch drops instances as they are done, until none is left or it is time to list them again.
func (w *waiter) watch(ctx context.Context) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), relistEvery)
	defer cancel()
	m, err := w.choose(ctx)
	if err != nil {
		return
	}
	// etcd serves a watch that starts in the past only every 100 ms. So this one
	// starts now, and a list fills any gap since the last.
	for response := range m.Watch(ctx, w.hosts(), clientv3.WithPrefix(), clientv3.WithCreatedNotify()) {
		if response.Created && response.Header.Revision > w.listed {
			w.relist(ctx)
		}
		for _, event := range response.Events {
			if _, pending := w.pending[string(event.Kv.Key)]; pending && event.Type == mvccpb.DELETE {
				return // only a list tells a removal from the loss of the whole fleet
			}
			if !w.lost && decodeInstance(event.Kv.Value).Applied >= w.awaited.Sequence {
				delete(w.pending, string(event.Kv.Key))
			}
		}
		if len(w.pending) == 0 {
			return
		}
	}
	_ = sleep(ctx, retryPause) // a watch that fails at once must not make a busy loop
}
