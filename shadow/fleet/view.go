package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

const (
	maxCatchUp = 200    // edits that a mirror may lag by and still fetch only what they changed
	pageSize   = 10_000 // entries in one reply of a full read
)

// A state is the fleet's entries after one edit. The zero state is none.
type state struct {
	shadow.Mirror
	entries *shadow.Snapshot
}

// stateOf returns the zero state unless file is a mirror of that fleet.
func stateOf(file *shadow.Snapshot, fleet string) state {
	if file != nil {
		if m, ok := file.Mirror(); ok && m.Fleet == fleet {
			return state{m, file}
		}
	}
	return state{}
}

// newer prefers a if the two are of the same age.
func newer(a, b state) state {
	if b.Sequence > a.Sequence {
		return b
	}
	return a
}

// is reports whether s has exactly the entries that h names.
func (s state) is(h head) bool {
	return s.entries != nil && s.Mirror == h.mirror() && s.entries.EntriesDigest() == h.Digest
}

// A view is what one linearizable read saw.
type view struct {
	head
	unchanged clientv3.Cmp // holds while the head is still this one
	revision  int64
	base      state
	log       []logRecord          // from base's own record on, if etcd still has that
	extra     [][]*mvccpb.KeyValue // the results of observe's extra gets
}

// The ways in which etcd can fail to hold the fleet that a host follows.
var (
	errNoFleet    = errors.New("holds no fleet")
	errOtherFleet = errors.New("holds another fleet")
	errRestored   = errors.New("was it restored from a snapshot?")
	errClosed     = errors.New("was closed")
)

// observe reads the head, and fails unless it continues base's history. base
// must date from before the call. An empty fleet id stands for any fleet.
// With errRestored and errClosed, the view is complete all the same.
func (c *cluster) observe(ctx context.Context, fleet string, base state, extra ...clientv3.Op) (view, error) {
	gets := append([]clientv3.Op{clientv3.OpGet(c.head())}, extra...)
	if base.Sequence > 0 {
		gets = append(gets, clientv3.OpGet(c.log(base.Sequence), clientv3.WithRange(c.log(base.Sequence+maxCatchUp))))
	}
	response, err := c.read(ctx, gets...)
	if err != nil {
		return view{}, err
	}
	heads := rangeAt(response, 0).Kvs
	if len(heads) == 0 {
		return view{}, fmt.Errorf("%s %w under %s", c.name, errNoFleet, c.keys)
	}
	v := view{base: base, revision: response.Header.Revision}
	v.unchanged = clientv3.Compare(clientv3.Value(c.head()), "=", string(heads[0].Value))
	err = json.Unmarshal(heads[0].Value, &v.head)
	if err != nil || v.Fleet == "" || v.Version != layoutVersion && v.ClosedBy == "" {
		return view{}, fmt.Errorf("%s holds something at %s that this release of tokend did not write", c.name, c.head())
	}
	for i := range extra {
		v.extra = append(v.extra, rangeAt(response, 1+i).Kvs)
	}
	if base.Sequence > 0 {
		for i, kv := range rangeAt(response, len(gets)-1).Kvs {
			var record logRecord
			if string(kv.Key) != c.log(base.Sequence+uint64(i)) || json.Unmarshal(kv.Value, &record) != nil {
				break
			}
			v.log = append(v.log, record)
		}
	}

	switch {
	case fleet != "" && v.Fleet != fleet:
		return view{}, fmt.Errorf("%s %w under %s than the one this host joined", c.name, errOtherFleet, c.keys)
	case v.Sequence < base.Sequence:
		return v, c.restored(fmt.Sprintf("is at sequence number %d, behind this host's %d", v.Sequence, base.Sequence),
			"the newest mirror")
	case len(v.log) > 0 && v.log[0].Nonce != base.Nonce:
		return v, c.restored(fmt.Sprintf("has another edit number %d than this host", base.Sequence), "the newest mirror")
	case v.ClosedBy != "":
		return v, c.closed(v.head)
	}
	return v, nil
}

func (c *cluster) closed(h head) error {
	return fmt.Errorf("the fleet under %s %w when %s started a new one under %s; join that one",
		c.keys, errClosed, secret.Quote(h.ClosedBy), secret.Quote(h.ClosedFor))
}

func (c *cluster) restored(finding, newest string) error {
	return fmt.Errorf("%s %s: %w Then run `tokend fleet init` with a new prefix on %s, "+
		"and join the other hosts to that fleet", c.name, finding, errRestored, newest)
}

// checkNoneAhead fails if one of the instances has found that etcd has lost
// edits. Those may be revocations, so nobody may act on what etcd holds.
func (c *cluster) checkNoneAhead(instances []*mvccpb.KeyValue) error {
	var host string
	var furthest uint64
	for _, kv := range instances {
		if i := decodeInstance(kv.Value); i.Ahead > furthest {
			host, furthest = secret.Quote(c.hostOf(string(kv.Key))), i.Ahead
		}
	}
	if furthest == 0 {
		return nil
	}
	return c.restored(fmt.Sprintf("has lost edit number %d, which the host %s has", furthest, host), host)
}

// fetch returns the state that v's head names, reading no more than it must.
// The head's digest vouches for the result, however it was put together.
func (c *cluster) fetch(ctx context.Context, v view) (state, error) {
	if v.base.is(v.head) {
		return v.base, nil
	}
	if ids, ok := v.changedIDs(); ok {
		values, err := c.readEntries(ctx, v, ids)
		if err != nil {
			return state{}, err
		}
		if s, ok := v.build(v.base.entries, values); ok {
			return s, nil
		}
	}
	values, err := c.readAllEntries(ctx, v)
	if err != nil {
		return state{}, err
	}
	if s, ok := v.build(new(shadow.Snapshot), values); ok {
		return s, nil
	}
	return state{}, fmt.Errorf("the entries in %s do not match their digest: something other than tokend changed %s",
		c.name, c.generations())
}

// build returns from with those values, if that gives the entries which h names.
func (h head) build(from *shadow.Snapshot, values map[string]string) (state, bool) {
	entries, err := from.With(values)
	s := state{h.mirror(), entries}
	return s, err == nil && s.is(h)
}

// latest is observe and then fetch, again if a compaction came between them.
// It fails while a host is ahead of etcd. The view's first extra is the
// instances, and the results of the caller's own gets follow.
func (c *cluster) latest(ctx context.Context, fleet string, base state, extra ...clientv3.Op) (view, state, error) {
	for {
		v, err := c.observe(ctx, fleet, base, append([]clientv3.Op{getAll(c.hosts())}, extra...)...)
		if err == nil {
			err = c.checkNoneAhead(v.extra[0])
		}
		if err != nil {
			return v, state{}, err
		}
		if s, err := c.fetch(ctx, v); !errors.Is(err, rpctypes.ErrCompacted) {
			return v, s, err
		}
	}
}

// changedIDs returns the ids that edits have changed since the base, if the log
// has them all and they are not so many that a full read is quicker.
func (v view) changedIDs() ([]string, bool) {
	if len(v.log) < 2 || v.base.Sequence+uint64(len(v.log)-1) != v.Sequence {
		return nil, false
	}
	ids := make(map[string]bool)
	for _, record := range v.log[1:] {
		if len(record.IDs) == 0 {
			return nil, false
		}
		for _, id := range record.IDs {
			ids[id] = true
		}
		if len(ids) > 2*pageSize {
			return nil, false
		}
	}
	return slices.Sorted(maps.Keys(ids)), true
}

// readEntries returns the JSON of those ids as of v, which is empty for one that is deleted.
func (c *cluster) readEntries(ctx context.Context, v view, ids []string) (map[string]string, error) {
	values := make(map[string]string, len(ids))
	for batch := range slices.Chunk(ids, maxOps) {
		var gets []clientv3.Op
		for _, id := range batch {
			gets = append(gets, clientv3.OpGet(c.entries(v.Generation)+id, clientv3.WithRev(v.revision)))
		}
		response, err := c.read(ctx, gets...)
		if err != nil {
			return nil, err
		}
		for i, id := range batch {
			values[id] = ""
			if kvs := rangeAt(response, i).Kvs; len(kvs) > 0 {
				values[id] = string(kvs[0].Value)
			}
		}
	}
	return values, nil
}

func (c *cluster) readAllEntries(ctx context.Context, v view) (map[string]string, error) {
	values, prefix := make(map[string]string), c.entries(v.Generation)
	toEnd := clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix))
	for from, more := prefix, true; more; {
		get := clientv3.OpGet(from, toEnd, clientv3.WithRev(v.revision), clientv3.WithLimit(pageSize))
		response, err := c.do(ctx, largeRequest, get)
		if err != nil {
			return nil, err
		}
		page := response.Get()
		for _, kv := range page.Kvs {
			values[string(kv.Key[len(prefix):])] = string(kv.Value)
		}
		if more = page.More; more {
			from = string(page.Kvs[len(page.Kvs)-1].Key) + "\x00"
		}
	}
	return values, nil
}
