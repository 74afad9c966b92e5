package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
)

const (
	// By default etcd takes 128 operations on the way from a transaction down to
	// any that is nested in it, and 1.5 MiB in a request. These leave room for
	// what an edit writes besides its entries.
	maxOps     = 48
	maxRequest = 1 << 20
	opOverhead = 16 // bytes of a request that frame one operation

	maxRecord = 128 << 10 // bytes; an edit whose ids take more makes every host read all entries
	logLength = 100_000   // edits whose records are kept
)

var errHeadMoved = errors.New("other edits keep getting in first")

// A plan is what one edit writes to etcd.
type plan struct {
	unchanged clientv3.Cmp // holds while the head is the one that the edit started from
	next      head
	after     *shadow.Snapshot
	record    logRecord
	staged    []clientv3.Op // written beforehand, under a generation that no head names yet
	writes    []clientv3.Op // written together with the head
}

// plan prepares changes to the entries of v. If they do not fit in one request,
// it stages all entries as a new generation, so that the edit is still all or nothing.
func (c *cluster) plan(v view, before *shadow.Snapshot, changes []shadow.Change) (p plan, err error) {
	values := make(map[string]string, len(changes))
	for _, change := range changes {
		write := clientv3.OpDelete(c.entries(v.Generation) + change.ID)
		if change.New != nil {
			write = clientv3.OpPut(c.entries(v.Generation)+change.ID, change.New.JSON())
		}
		values[change.ID], p.writes = string(write.ValueBytes()), append(p.writes, write)
		p.record.IDs = append(p.record.IDs, change.ID)
	}
	if len(encode(p.record)) > maxRecord {
		p.record.IDs = nil
	}
	// The digest must be of what hosts will build, so build it as they do.
	if p.after, err = before.With(values); err != nil {
		return p, err
	}
	p.unchanged, p.next = v.unchanged, v.head
	p.next.Sequence, p.next.Nonce, p.next.Digest = v.Sequence+1, randomID(), p.after.EntriesDigest()
	if sizeOf(p.writes...) > maxRequest {
		p.next.Generation, p.staged, p.writes = p.next.Nonce, c.putAll(p.next.Nonce, p.after), nil
	}
	return p, nil
}

func (c *cluster) putAll(generation string, entries *shadow.Snapshot) []clientv3.Op {
	puts := make([]clientv3.Op, 0, entries.Len())
	for e := range entries.Entries("") {
		puts = append(puts, clientv3.OpPut(c.entries(generation)+e.ID(), e.JSON()))
	}
	return puts
}

// commit carries a plan out. It fails with errHeadMoved, and has then changed
// nothing, if another edit came first. It also returns how many bytes it staged.
func (c *cluster) commit(ctx context.Context, p plan) (r receipt, staged int, err error) {
	for puts := p.staged; len(puts) > 0; {
		n := max(fitting(puts), 1)
		// Any other edit deletes what was staged so far, so there is no use in going on after one.
		if err := c.writeIf(ctx, p.unchanged, nest(puts[:n])...); err != nil {
			return r, staged, err
		}
		staged, puts = staged+sizeOf(puts[:n]...), puts[n:]
	}
	r, err = c.swapHead(ctx, p)
	return r, staged, err
}

// writeIf fails with errHeadMoved unless the head is unchanged.
func (c *cluster) writeIf(ctx context.Context, unchanged clientv3.Cmp, writes ...clientv3.Op) error {
	response, err := c.txn(ctx, largeRequest, []clientv3.Cmp{unchanged}, writes)
	if err == nil && !response.Succeeded {
		return errHeadMoved
	}
	return err
}

// swapHead is the one transaction that makes an edit happen. It also deletes
// every other generation: the old one, and any that a killed edit has left.
func (c *cluster) swapHead(ctx context.Context, p plan) (receipt, error) {
	next, record, writes := p.next, p.record, nest(p.writes)
	record.Nonce = next.Nonce
	current, end := c.entries(next.Generation), clientv3.GetPrefixRangeEnd
	writes = append(writes,
		clientv3.OpPut(c.head(), encode(next)),
		clientv3.OpPut(c.log(next.Sequence), encode(record)),
		clientv3.OpDelete(c.generations(), clientv3.WithRange(current)),
		clientv3.OpDelete(end(current), clientv3.WithRange(end(c.generations()))),
	)
	if next.Sequence > logLength {
		writes = append(writes, clientv3.OpDelete(c.log(next.Sequence-logLength)))
	}
	// The nonce in the log says whether this edit was stored, which the
	// transaction's outcome does not if it was sent twice.
	outcome := []clientv3.Op{clientv3.OpGet(c.log(next.Sequence)), getAll(c.hosts())}
	if err := ctx.Err(); err != nil {
		return receipt{}, err
	}
	ctx = context.WithoutCancel(ctx) // once it is sent, the caller needs to know the outcome
	response, err := c.txn(ctx, commitRequest, []clientv3.Cmp{p.unchanged}, append(writes, outcome...), outcome...)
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
	kvs := rangeAt(response, last-1).Kvs
	if len(kvs) == 0 || json.Unmarshal(kvs[0].Value, &logged) != nil || logged.Nonce != next.Nonce {
		return receipt{}, notStored
	}
	return receipt{next, rangeAt(response, last).Kvs, response.Header.Revision, time.Now()}, nil
}

// sizeOf returns the bytes that writes take in a request.
func sizeOf(writes ...clientv3.Op) (size int) {
	for _, op := range writes {
		size += len(op.KeyBytes()) + len(op.ValueBytes()) + opOverhead
	}
	return size
}

// fitting returns how many of the first writes fit in one request.
func fitting(writes []clientv3.Op) int {
	size := 0
	for i, op := range writes {
		if size += sizeOf(op); size > maxRequest {
			return i
		}
	}
	return len(writes)
}

// nest groups writes into two levels of inner transactions, so that only their
// bytes limit how many one request holds.
func nest(writes []clientv3.Op) []clientv3.Op {
	for range 2 {
		var groups []clientv3.Op
		for group := range slices.Chunk(writes, maxOps) {
			groups = append(groups, clientv3.OpTxn(nil, group, nil))
		}
		writes = groups
	}
	return writes
}
