package fleet

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	queuePoll      = 10 * time.Millisecond
	queueHeartbeat = time.Second
	// queueSilence is how long after its last heartbeat an edit loses its place.
	queueSilence = 4 * queueHeartbeat

	revocationValue, editValue = "revocation", "edit"
)

// A place is an edit's key in the queue of those that want to commit.
//
// Of two edits that race for the head the faster wins, so a busy application
// could keep a slower edit out for ever. An edit that has lost therefore takes a
// place, and later edits let it go first. A revocation waits only for earlier
// revocations. The queue decides only the order; the compare-and-swap of the
// head is what keeps edits apart.
type place struct {
	*cluster
	key     string // empty until the place is taken
	revokes bool
	stop    func() // ends the heartbeat
}

// ahead returns the places in queue that go before this one.
func (p *place) ahead(queue []*mvccpb.KeyValue) (ahead []*mvccpb.KeyValue) {
	own := slices.IndexFunc(queue, func(kv *mvccpb.KeyValue) bool { return string(kv.Key) == p.key })
	for _, kv := range queue {
		earlier := own < 0 || kv.CreateRevision < queue[own].CreateRevision
		if earlier && (!p.revokes || string(kv.Value) == revocationValue) {
			ahead = append(ahead, kv)
		}
	}
	return ahead
}

// wait takes the place, unless it is taken, and returns when nobody is ahead. It
// removes the places of processes that have died or frozen.
func (p *place) wait(ctx context.Context) error {
	if p.key == "" {
		if err := p.take(ctx); err != nil {
			return err
		}
	}
	firstSeen := make(map[int64]time.Time) // of each heartbeat, by its revision
	for {
		response, err := p.read(ctx, getAll(p.queue()))
		if err != nil {
			return err
		}
		ahead := p.ahead(rangeAt(response, 0).Kvs)
		if len(ahead) == 0 {
			return nil
		}
		for _, kv := range ahead {
			if at, seen := firstSeen[kv.ModRevision]; !seen {
				firstSeen[kv.ModRevision] = time.Now()
			} else if time.Since(at) > queueSilence {
				if err := p.remove(ctx, string(kv.Key)); err != nil {
					return err
				}
			}
		}
		if err := sleep(ctx, queuePoll); err != nil {
			return err
		}
	}
}

func (p *place) take(ctx context.Context) error {
	p.key = p.queue() + randomID()
	put := clientv3.OpPut(p.key, editValue)
	if p.revokes {
		put = clientv3.OpPut(p.key, revocationValue)
	}
	beating, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var heartbeat sync.WaitGroup
	heartbeat.Go(func() {
		for sleep(beating, queueHeartbeat) == nil {
			_, _ = p.do(beating, smallRequest, put) // at worst, the edit loses its place
		}
	})
	p.stop = func() { cancel(); heartbeat.Wait() }
	_, err := p.do(ctx, smallRequest, put)
	return err
}

// leave gives the place up, if it was taken.
func (p *place) leave(ctx context.Context) {
	if p.key == "" {
		return
	}
	p.stop()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), queueSilence)
	defer cancel()
	_ = p.remove(ctx, p.key) // if this fails, the next edit removes it
}
