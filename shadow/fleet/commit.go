package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
)

const (
	// By default etcd takes 1.5 MiB in a request, and 128 operations on the way
	// from a transaction down to any that is nested in it.
	maxOps     = 64
	maxWrites  = 48 * maxOps
	maxRequest = 1 << 20

	maxLoggedIDs = 500     // a larger edit makes every host read all entries
	logLength    = 100_000 // edits whose records are kept
)

var errHeadMoved = errors.New("other edits keep getting in first")

// A receipt says who must still acknowledge a head.
type receipt struct {
	head
	instances []*mvccpb.KeyValue // listed when the head was stored, or later
	revision  int64              // of that list
	replied   time.Time          // no earlier than when the head was stored
}

func (c *cluster) listInstances() clientv3.Op {
	return clientv3.OpGet(c.hosts(), clientv3.WithPrefix())
}

// receiptFor returns a new receipt of a head that is stored already. It fails if
// etcd has lost that head, since a host that is not listed then may not be gone.
func (c *cluster) receiptFor(ctx context.Context, h head) (receipt, error) {
	v, err := c.observe(ctx, h.Fleet, state{Mirror: h.mirror()}, c.listInstances())
	if err != nil {
		return receipt{}, err
	}
	return receipt{h, v.extra.Kvs, v.revision, time.Now()}, nil
}

// commit makes changes to the entries of v, all or nothing. It fails with
// errHeadMoved, and has then changed nothing, if v's head is no longer current.
func (c *cluster) commit(ctx context.Context, v view, before *shadow.Snapshot, changes []shadow.Change) (state, receipt, error) {
	values := make(map[string]string, len(changes))
	var writes []clientv3.Op
	var record logRecord
	for _, change := range changes {
		if key := c.entries(v.Generation) + change.ID; change.New == nil {
			values[change.ID], writes = "", append(writes, clientv3.OpDelete(key))
		} else {
			values[change.ID], writes = change.New.JSON(), append(writes, clientv3.OpPut(key, change.New.JSON()))
		}
		if len(changes) <= maxLoggedIDs {
			record.IDs = append(record.IDs, change.ID)
		}
	}
	// The digest must be of what hosts will build, so build it as they do.
	after, err := before.With(values)
	if err != nil {
		return state{}, receipt{}, err
	}
	next := v.head
	next.Sequence, next.Nonce, next.Digest = v.Sequence+1, randomID(), after.EntriesDigest()
	if fitting(writes) < len(writes) {
		next.Generation, writes = next.Nonce, nil
		if err := c.stage(ctx, v.unchanged, next.Generation, after); err != nil {
			return state{}, receipt{}, err
		}
	}
	r, err := c.swapHead(ctx, v.unchanged, next, record, nest(writes))
	return state{next.mirror(), after}, r, err
}

// create stores local's entries as a new fleet.
func (c *cluster) create(ctx context.Context, local *shadow.Snapshot, lease time.Duration) (state, error) {
	values := make(map[string]string, local.Len())
	for e := range local.Entries("") {
		values[e.ID()] = e.JSON()
	}
	entries, err := new(shadow.Snapshot).With(values) // as in commit
	if err != nil {
		return state{}, fmt.Errorf("cannot copy the entry %w; fix or delete it first", err)
	}
	first := head{
		Version: layoutVersion, Fleet: randomID(), Lease: lease,
		Sequence: 1, Nonce: randomID(), Generation: randomID(), Digest: entries.EntriesDigest(),
	}
	noFleet := clientv3.Compare(clientv3.CreateRevision(c.head()), "=", 0)
	err = c.stage(ctx, noFleet, first.Generation, entries)
	if err == nil {
		// What an earlier fleet left here would pass for acknowledgements and history.
		_, err = c.swapHead(ctx, noFleet, first, logRecord{}, []clientv3.Op{
			clientv3.OpDelete(c.hosts(), clientv3.WithPrefix()),
			clientv3.OpDelete(c.log(2), clientv3.WithRange(clientv3.GetPrefixRangeEnd(c.logs()))),
		})
	}
	if errors.Is(err, errHeadMoved) {
		err = fmt.Errorf("%w: %s holds a fleet under %s already; join it, or choose another prefix", ErrRefused, c.name, c.keys)
	}
	return state{first.mirror(), entries}, err
}

// stage writes entries as a generation that no head names yet. It stops as soon
// as the head moves, because that edit has deleted what was staged so far.
func (c *cluster) stage(ctx context.Context, unchanged clientv3.Cmp, generation string, entries *shadow.Snapshot) error {
	puts := make([]clientv3.Op, 0, entries.Len())
	for e := range entries.Entries("") {
		puts = append(puts, clientv3.OpPut(c.entries(generation)+e.ID(), e.JSON()))
	}
	for len(puts) > 0 {
		n := max(fitting(puts), 1)
		response, err := c.txn(ctx, largeRequest, []clientv3.Cmp{unchanged}, nest(puts[:n]))
		if err != nil {
			return err
		}
		if !response.Succeeded {
			return errHeadMoved
		}
		puts = puts[n:]
	}
	return nil
}

// swapHead is the one transaction that makes an edit happen. It also deletes
// every other generation: the old one, and any that a killed edit has left.
func (c *cluster) swapHead(ctx context.Context, unchanged clientv3.Cmp, next head, record logRecord, writes []clientv3.Op) (receipt, error) {
	record.Nonce = next.Nonce
	current := c.entries(next.Generation)
	writes = append(writes,
		clientv3.OpPut(c.head(), encode(next)),
		clientv3.OpPut(c.log(next.Sequence), encode(record)),
		clientv3.OpDelete(c.generations(), clientv3.WithRange(current)),
		clientv3.OpDelete(clientv3.GetPrefixRangeEnd(current), clientv3.WithRange(clientv3.GetPrefixRangeEnd(c.generations()))),
	)
	if next.Sequence > logLength {
		writes = append(writes, clientv3.OpDelete(c.log(next.Sequence-logLength)))
	}
	// The nonce in the log says whether this edit was stored, which the
	// transaction's outcome does not if it was sent twice.
	outcome := []clientv3.Op{clientv3.OpGet(c.log(next.Sequence)), c.listInstances()}
	if err := ctx.Err(); err != nil {
		return receipt{}, err
	}
	ctx = context.WithoutCancel(ctx) // once it is sent, the caller needs to know the outcome
	response, err := c.txn(ctx, commitRequest, []clientv3.Cmp{unchanged}, append(writes, outcome...), outcome...)
	notStored := errHeadMoved
	if errors.Is(err, rpctypes.ErrNoSpace) {
		// etcd applies the write that fills it, and reports this error all the same.
		notStored = err
		response, err = c.read(ctx, outcome...)
	}
	switch {
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		return receipt{}, err
	case err != nil:
		return receipt{}, fmt.Errorf("%w; the edit may or may not have been stored", err)
	}
	last := len(response.Responses) - 1
	var logged logRecord
	if kvs := rangeAt(response, last-1).Kvs; len(kvs) == 0 || json.Unmarshal(kvs[0].Value, &logged) != nil || logged.Nonce != next.Nonce {
		return receipt{}, notStored
	}
	return receipt{next, rangeAt(response, last).Kvs, response.Header.Revision, time.Now()}, nil
}

// fitting returns how many of the first writes fit in one request.
func fitting(writes []clientv3.Op) int {
	size := 0
	for i, op := range writes {
		if size += len(op.KeyBytes()) + len(op.ValueBytes()); i == maxWrites || size > maxRequest {
			return i
		}
	}
	return len(writes)
}

// nest groups writes into inner transactions, so that one request holds more of them.
func nest(writes []clientv3.Op) (nested []clientv3.Op) {
	for group := range slices.Chunk(writes, maxOps) {
		nested = append(nested, clientv3.OpTxn(nil, group, nil))
	}
	return nested
}
