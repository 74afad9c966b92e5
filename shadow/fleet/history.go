package fleet

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// An edit's lines are in etcd as one gzip stream, cut into parts:
//
//	PREFIX/data/history/FLEET/SEQUENCE/NONCE/000000            staged, if there are many
//	PREFIX/data/history/FLEET/SEQUENCE/NONCE/last SIZE ACTOR   written together with the head
//
// An edit without a last part has lost its lines, or was made by an older release.
const (
	lastPart = "last "

	// maxHistory caps etcd's copy, unless a sixteenth of its quota is less. It counts
	// the lines as a file holds them, and editOverhead for each edit.
	maxHistory   = 128 << 20
	editOverhead = 512
	// maxCarried caps what a host's own history adds to a fleet that it starts or joins.
	maxCarried = maxHistory / 4

	maxCommit = maxRequest + 400<<10 // of an edit's entries, record and last part together
)

func (k keys) histories() string { return string(k) + "/data/history/" }

func (k keys) history(fleet string, sequence uint64) string {
	return fmt.Sprintf("%s%s/%020d/", k.histories(), fleet, sequence)
}

// parsePart splits a key of the history into its edit's number and the name of its part.
func (k keys) parsePart(key []byte) (sequence uint64, part string) {
	fields := append(strings.SplitN(string(key[len(k.histories()):]), "/", 4), "", "", "")
	sequence, _ = strconv.ParseUint(fields[1], 10, 64) // zero is no edit's
	return sequence, fields[3]
}

// withLines returns p with the writes that store its lines.
func (k keys) withLines(p plan, lines []byte) plan {
	var packed bytes.Buffer
	w, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed) // the level is valid, and a Buffer takes everything
	w.Write(lines)
	w.Close()
	edit, end := k.history(p.next.Fleet, p.next.Sequence), clientv3.GetPrefixRangeEnd
	own := edit + p.next.Nonce + "/"
	room := maxCommit - sizeOf(p.writes...) - len(encode(p.record))
	for part := 0; packed.Len() > room; part++ {
		p.staged = append(p.staged, clientv3.OpPut(fmt.Sprintf("%s%06d", own, part), string(packed.Next(maxRequest/2))))
	}
	// The cap takes whole edits, so an edit counts as an operator's if any of its lines is.
	var actor []byte
	for line := range bytes.Lines(lines) {
		if a := history.Text(line).Actor(); actor == nil || history.IsIssuer(actor) && !history.IsIssuer(a) {
			actor = a
		}
	}
	p.writes = append(p.writes,
		clientv3.OpPut(fmt.Sprintf("%s%s%d %s", own, lastPart, len(lines), actor), packed.String()),
		// These remove what an attempt at the same sequence number has left.
		clientv3.OpDelete(edit, clientv3.WithRange(own)), clientv3.OpDelete(end(own), clientv3.WithRange(end(edit))))
	return p
}

func (e *edit) hasLines() bool { return e.options.Record != nil && len(e.options.Record.Lines) > 0 }

// withLines leaves the lines out if they would take the room that a revocation needs.
func (e *edit) withLines(p plan, a *admission) plan {
	record := e.options.Record
	if !e.hasLines() {
		return p
	}
	full := e.session.withLines(p, record.Lines)
	if size := sizeOf(full.staged...); record.Revocation && size > 0 && a.admitStaged(size) != nil {
		record.Warning = fmt.Errorf("this revocation is not recorded, so an import could undo it: %s has no room",
			a.name)
		return p
	}
	return full
}

// forEachPart visits the keys of a fleet's history from one edit on, as they were in v.
func (c *cluster) forEachPart(ctx context.Context, v view, from uint64, visit func(*mvccpb.KeyValue),
	options ...clientv3.OpOption,
) error {
	options = append(options, clientv3.WithRange(c.history(v.Fleet, v.Sequence+1)),
		clientv3.WithRev(v.revision), clientv3.WithLimit(pageSize))
	for key, more := c.history(v.Fleet, from), from <= v.Sequence; more; {
		response, err := c.do(ctx, largeRequest, clientv3.OpGet(key, options...))
		if err != nil {
			return err
		}
		for _, kv := range response.Get().Kvs {
			visit(kv)
			key = string(kv.Key) + "\x00"
		}
		more = response.Get().More
	}
	return nil
}

// readLines returns the lines of the edits after one, and the number of the last edit.
func (c *cluster) readLines(ctx context.Context, fleet string, after uint64) (lines []byte, head uint64, err error) {
	log := clientv3.OpGet(c.log(after+1), clientv3.WithRange(c.log(after+1+maxCatchUp)))
	v, err := c.observe(ctx, fleet, state{}, log)
	if err != nil && !errors.Is(err, errClosed) {
		return nil, 0, err
	}
	logged := make(map[string]logRecord)
	for _, kv := range v.extra[0] {
		var record logRecord
		if json.Unmarshal(kv.Value, &record) == nil {
			logged[string(kv.Key)] = record
		}
	}
	// skipTo marks the edits before one as lost, by id where the log has those. The
	// first edit only copies a store, so it loses nothing.
	next := max(after+1, 2)
	skipTo := func(sequence uint64) {
		for ; next < sequence; next++ {
			ids := logged[c.log(next)].IDs
			for _, id := range ids {
				lines = history.AppendLost(lines, secret.RedactStored(id))
			}
			if len(ids) == 0 {
				lines, next = history.AppendLost(lines, ""), sequence
			}
		}
		next = sequence + 1
	}
	var packed bytes.Buffer
	var packedEdit []byte // the start of the keys whose values are in packed
	var unpacker gzip.Reader
	err = c.forEachPart(ctx, v, after+1, func(kv *mvccpb.KeyValue) {
		sequence, part := c.parsePart(kv.Key)
		if edit := kv.Key[:len(kv.Key)-len(part)]; !bytes.Equal(edit, packedEdit) {
			packed.Reset()
			packedEdit = edit
		}
		if packed.Write(kv.Value); strings.HasPrefix(part, lastPart) && unpacker.Reset(&packed) == nil {
			if text, err := io.ReadAll(io.LimitReader(&unpacker, 4*maxHistory)); err == nil {
				skipTo(sequence)
				lines = append(lines, text...)
			}
		}
	})
	skipTo(v.Sequence + 1)
	return lines, v.Sequence, err
}

// copyHistory adds to the history of the store at path what it lacks of the fleet's.
// afresh distrusts the file's own word on how much that is.
func (s session) copyHistory(ctx context.Context, path string, afresh bool) error {
	for {
		c, err := history.File{Store: path}.StartCopy(s.settings.Fleet, afresh)
		if err != nil {
			return err
		}
		lines, head, err := s.readLines(ctx, s.settings.Fleet, c.Sequence)
		if err != nil || head <= c.Sequence {
			return err
		}
		if err := c.Finish(lines, head); !errors.Is(err, history.ErrOvertaken) {
			return err
		}
	}
}

// History returns this host's history, once it has copied what that lacks of the fleet's.
func (b *Backend) History(ctx context.Context) (manage.History, error) {
	s, err := b.connect()
	if errors.Is(err, ErrNotJoined) {
		return b.file.History(ctx)
	}
	if err == nil {
		err = s.copyHistory(ctx, b.path, false)
	}
	return manage.History{Store: b.path}, err
}

// A historyCopier copies beside the steps of a sync, so that a slow or failing
// copy delays no revocation.
type historyCopier struct {
	onError func(error)   // nil for a writer that does not copy
	done    chan struct{} // closed when the latest copy has ended; the fields below are then safe to read
	copied  uint64
	failure string
}

// startCopy returns a function that waits a moment for the copy. An edit's lines
// are therefore normally on every host when the edit returns.
func (w *mirrorWriter) startCopy(ctx context.Context, sequence uint64) (wait func()) {
	const patience = 100 * time.Millisecond
	c := &w.copier
	if c.onError == nil || c.done != nil && !isClosed(c.done) || c.copied == sequence {
		return func() {}
	}
	done := make(chan struct{})
	c.done = done
	go func() {
		defer close(done)
		err := w.copyHistory(ctx, w.path, false)
		if err == nil {
			c.copied, err = sequence, history.File{Store: w.path}.Trim()
		}
		if failure := fmt.Sprint(err); failure != c.failure && ctx.Err() == nil {
			if c.failure = failure; err != nil {
				c.onError(err)
			}
		}
	}()
	return func() {
		select {
		case <-done:
		case <-time.After(patience):
		}
	}
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// trimHistory runs after an edit that is no revocation. Finding the size of etcd's
// copy takes a long read, so it does that about once for each sixteenth of the cap.
func (e *edit) trimHistory(ctx context.Context) {
	record := e.options.Record
	if !e.hasLines() || !record.MayTrim() {
		return
	}
	limit := min(maxHistory, e.backend.limits.space(ctx, e.session.cluster).quota/16)
	if rand.Int64N(limit/16+1) > int64(len(record.Lines)+editOverhead) {
		return
	}
	if err := e.session.trimHistory(ctx, e.session.settings.Fleet, limit); err != nil {
		record.Warning = fmt.Errorf("cannot trim the fleet's history: %w", err)
	}
}

// trimHistory cuts a history that is near limit to three quarters of that, by the
// rule for a file. It keeps the first edit, which has all that came before the fleet.
func (c *cluster) trimHistory(ctx context.Context, fleet string, limit int64) error {
	v, err := c.observe(ctx, fleet, state{})
	if err != nil {
		return err
	}
	type recorded struct {
		size  int64
		actor string
	}
	edits, sizes, total := make(map[uint64]recorded), make(map[string]int64), int64(0)
	err = c.forEachPart(ctx, v, 2, func(kv *mvccpb.KeyValue) {
		sequence, part := c.parsePart(kv.Key)
		r := edits[sequence]
		if label, isLast := strings.CutPrefix(part, lastPart); isLast {
			size, actor, _ := strings.Cut(label, " ")
			r.size, _ = strconv.ParseInt(size, 10, 64)
			r.size, r.actor = r.size+editOverhead, actor
			sizes[actor], total = sizes[actor]+r.size, total+r.size
		}
		edits[sequence] = r
	}, clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	var excess map[string]int64
	if total > limit-limit/8 {
		excess = history.Excess(sizes, limit/4*3)
	}
	var deletes []clientv3.Op
	for _, sequence := range slices.Sorted(maps.Keys(edits)) {
		if r := edits[sequence]; r.size == 0 || excess[r.actor] > 0 { // without a size, it was only ever staged
			deletes = append(deletes, clientv3.OpDelete(c.history(fleet, sequence), clientv3.WithPrefix()))
			if r.size > 0 {
				excess[r.actor] -= r.size
			}
		}
	}
	for batch := range slices.Chunk(deletes, maxOps*maxOps) {
		if _, err := c.txn(ctx, largeRequest, nil, nest(batch)); err != nil {
			return err
		}
	}
	return nil
}

// closeCopy is for a host that stops following a fleet, with m as its last mirror.
// If its history does not go that far, it says there that lines are lost.
func closeCopy(path string, m shadow.Mirror) {
	file := history.File{Store: path}
	if m.Sequence < 2 {
		return
	}
	if c, err := file.StartCopy(m.Fleet, false); err != nil || c.Sequence < m.Sequence {
		if file.Append(history.AppendLost(nil, "")) != nil {
			file.MarkLost()
		}
	}
}

// checkNoneRevoked refuses a fleet that accepts a secret which this host has ended,
// or a token which it has disabled, unless the fleet has brought that back since.
// local is the host's store, or nil.
func (c *cluster) checkNoneRevoked(ctx context.Context, path string, local *shadow.Snapshot, fleet state) error {
	local = cmp.Or(local, new(shadow.Snapshot))
	file, ends, now := history.File{Store: path}, history.NewEnds(), time.Now()
	for e := range fleet.entries.All() {
		for _, c := range e.Credentials() {
			ends.Watch(history.Fingerprint(e.ID(), c))
		}
	}
	if err := ends.Read(file, math.MaxInt64); err != nil {
		return err
	}
	revoked := make(map[string]history.Line)
	var disabled []string
	for e := range fleet.entries.Entries("") {
		own := local.ByID(e.ID())
		if own != nil && own.Disabled() && !e.Disabled() {
			disabled = append(disabled, e.ID())
		}
		for _, c := range e.Credentials() {
			fingerprint := history.Fingerprint(e.ID(), c)
			end, ended := ends.Of(fingerprint)
			if !ended || !c.Live(now) || history.HasLive(own, fingerprint) {
				continue
			}
			l := end.Text.Decode()
			inGrace := !c.Until.IsZero() && slices.Contains(l.Fields, "secret") && slices.Contains(l.Fields, "previous")
			if !inGrace && !slices.Contains(l.Began, fingerprint) {
				revoked[e.ID()] = l
			}
		}
	}
	if len(disabled) > 0 {
		for l := range file.Lines(history.Filter{IDs: disabled}) {
			if l.Disabled && slices.Contains(l.Fields, "disabled") {
				revoked[l.ID] = l
			}
		}
	}
	if len(revoked) == 0 {
		return nil
	}

	lines, _, err := c.readLines(ctx, fleet.Fleet, 0)
	if err != nil {
		return err
	}
	for line := range bytes.Lines(lines) {
		l := history.Text(line).Decode()
		here, found := revoked[l.ID]
		enables := len(here.Ended) == 0 && !l.Disabled && slices.Contains(l.Fields, "disabled")
		if found && l.Time.After(here.Time) && (l.Revive || enables) {
			delete(revoked, l.ID)
		}
	}
	var named []string
	for _, id := range slices.Sorted(maps.Keys(revoked))[:min(len(revoked), 10)] {
		named = append(named, secret.Quote(id)+", revoked "+revoked[id].WhenAndWho())
	}
	if len(named) == 0 {
		return nil
	}
	return fmt.Errorf("%w: the fleet holds %d of the tokens that this host has revoked: %s; "+
		"revoke them in the fleet first", ErrRefused, len(revoked), strings.Join(named, "; "))
}

// mergeHistory ends an Init or a Join. It gives the fleet the lines with which this
// host has ended secrets on its own, so that no other host imports those, and then
// copies the fleet's lines. It returns a warning if it fails.
func mergeHistory(ctx context.Context, path string, own []history.Line) []string {
	var err error
	if len(own) > 0 {
		err = shareEnds(ctx, path, own)
	}
	err = cmp.Or(err, withSession(path, func(s session) error { return s.copyHistory(ctx, path, true) }))
	if err != nil {
		return []string{"this host's history and the fleet's are not merged: " + err.Error()}
	}
	return nil
}

func shareEnds(ctx context.Context, path string, own []history.Line) error {
	b, record := Open(path, Options{Wait: time.Nanosecond}), new(manage.Record)
	defer b.Close()
	err := b.Edit(ctx, manage.EditOptions{Record: record}, func(d *shadow.Draft) error {
		record.Lines = nil
		for _, l := range own {
			if e := d.Entry(l.ID); e != nil { // the line must not pass for the latest of the fleet's entry
				live := func(fingerprint string) bool { return history.HasLive(e, fingerprint) }
				ended := slices.DeleteFunc(slices.Clone(l.Ended), live)
				l = history.Line{Time: l.Time, Actor: l.Actor, Verb: l.Verb, ID: l.ID, Ended: ended}
			}
			record.Lines = l.Append(record.Lines)
		}
		return nil
	})
	if _, unconfirmed := errors.AsType[*manage.UnconfirmedError](err); unconfirmed {
		return nil // it has changed no token
	}
	return err
}
