package fleet

import (
	"context"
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

// await returns the hosts that may still serve something older than r's head,
// once there is none or limit has passed. A zero limit is the default.
//
// An instance is done when it has acknowledged the head or has been removed.
// One that registers after r was made reads the head after that, and so is safe.
func (c *cluster) await(ctx context.Context, r receipt, self string, limit time.Duration, addOnly bool) []string {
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

	pending := behind(r.instances, r.Sequence)
	for listed := r.revision; len(pending) > 0 && ctx.Err() == nil; {
		if c.watchAcknowledgements(ctx, pending, r.head, listed); len(pending) > 0 {
			listed = c.relist(ctx, pending, r.head)
		}
	}
	if r.Lease > 0 && !time.Now().Before(leasesEnd) {
		return nil
	}
	var hosts []string
	for key := range pending {
		hosts = append(hosts, c.hostOf(key))
	}
	// The host that edits is evidently not gone, even if it has been forgotten.
	// With a lease it has stopped answering; without one, nothing vouches for it.
	if r.Lease == 0 && !slices.ContainsFunc(r.instances, func(kv *mvccpb.KeyValue) bool { return c.hostOf(string(kv.Key)) == self }) {
		hosts = append(hosts, self)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// behind returns the keys of the instances, retired or not, that have not applied that sequence number.
func behind(instances []*mvccpb.KeyValue, sequence uint64) map[string]bool {
	keys := make(map[string]bool)
	for _, kv := range instances {
		if decodeInstance(kv.Value).Applied < sequence {
			keys[string(kv.Key)] = true
		}
	}
	return keys
}

// relist takes the instances that are done out of pending. It returns the
// revision of its list, or zero if it got none.
func (c *cluster) relist(ctx context.Context, pending map[string]bool, h head) int64 {
	r, err := c.receiptFor(ctx, h)
	if err != nil {
		return 0
	}
	still := behind(r.instances, h.Sequence)
	maps.DeleteFunc(pending, func(key string, _ bool) bool { return !still[key] })
	return r.revision
}

// watchAcknowledgements takes instances out of pending as they are done, until
// none is left or it is time to list them again.
func (c *cluster) watchAcknowledgements(ctx context.Context, pending map[string]bool, h head, listed int64) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), relistEvery)
	defer cancel()
	// etcd serves a watch that starts in the past only every 100 ms. So this one
	// starts now, and a list fills any gap since the last.
	for response := range c.client.Watch(ctx, c.hosts(), clientv3.WithPrefix(), clientv3.WithCreatedNotify()) {
		if response.Created && response.Header.Revision > listed {
			c.relist(ctx, pending, h)
		}
		for _, event := range response.Events {
			if event.Type == mvccpb.DELETE && pending[string(event.Kv.Key)] {
				return // only a list tells a removal from the loss of the whole fleet
			}
			if decodeInstance(event.Kv.Value).Applied >= h.Sequence {
				delete(pending, string(event.Kv.Key))
			}
		}
		if len(pending) == 0 {
			return
		}
	}
	_ = sleep(ctx, retryPause) // a watch that fails at once must not make a busy loop
}
