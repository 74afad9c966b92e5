package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/history"
)

// MinLease is the shortest lease. A shorter one would end during an election in etcd.
const MinLease = 5 * time.Second

// InitOptions are the optional settings of [Init].
type InitOptions struct {
	// Lease is how long a host goes on answering after it last reached etcd: zero
	// for no limit, or at least MinLease.
	Lease time.Duration
	// Force starts from the local mirror if this host's fleet cannot be closed.
	// What is revoked in that fleet from then on is not revoked in the new one.
	Force bool
	// Spent, if set, returns what this host has spent of quotas, which the fleet takes over.
	Spent func() ([]Spending, error)
}

// Init starts a new fleet with the tokens of the store at path, and joins it.
// On a host that is in a fleet, it first closes that one, so that no revocation
// goes there any more, and takes over its latest tokens and its hosts. Edits then
// wait for each of those hosts until it has joined or is forgotten.
func Init(ctx context.Context, path string, config Config, o InitOptions) (warnings []string, err error) {
	if o.Lease != 0 && o.Lease < MinLease {
		return nil, fmt.Errorf("a lease must be at least %v", MinLease)
	}
	if _, err := os.Stat(path); err != nil {
		return nil, err
	}
	var from seed
	var created bool
	err = enter(ctx, path, config, func(c *cluster, local *shadow.Snapshot) (state, error) {
		if local == nil {
			return state{}, whyUnusable(path)
		}
		// Whatever can be checked comes first, so that no fleet is closed for one that cannot start.
		if err := c.clear(ctx); err != nil {
			return state{}, err
		}
		if warnings, err = c.checkMembers(ctx, o.Lease, len(c.members)); err != nil {
			return state{}, err
		}
		member, err := memberID(ctx, path)
		if err != nil {
			return state{}, err
		}
		// If Init fails once the fleet is stored, this host goes on answering from what it has.
		from.hosts = []expectedHost{{config.Host, instance{Member: member, Knows: knownFeatures}}}
		from.entries = local
		from.mirror, _ = local.Mirror()
		if from.usage, err = KeptUsage(path); err != nil {
			return state{}, err
		}
		if err := (history.File{Store: path}).Check(); err != nil {
			return state{}, err
		}
		err = withSession(path, func(old session) error {
			err := old.closeFleet(ctx, config, &from)
			if err == nil {
				_ = old.copyHistory(ctx, path, false) // closeCopy notes a failure
			}
			return err
		})
		switch {
		case err == nil, errors.Is(err, ErrNotJoined), errors.Is(err, errNoFleet), errors.Is(err, errOtherFleet):
		case from.closed && !o.Force:
			return state{}, err
		case from.closed:
			warnings = append(warnings, "the old fleet's last edits or its usage may be lost: "+err.Error())
		case o.Force:
			warnings = append(warnings, "the old fleet is not closed, so its later edits are lost: "+err.Error())
		default:
			return state{}, fmt.Errorf("%w: %v", ErrNotClosed, err)
		}
		// What was spent is there from the start, so that no host that joins can spend it again.
		if o.Spent != nil {
			known, _ := o.Spent() // carryIn tries again, and warns
			if from.usage, err = from.usage.carrying(newClaimant(config.Host, member), known); err != nil {
				return state{}, err
			}
		}
		closeCopy(path, from.mirror)
		if from.lines, err = (history.File{Store: path}).Export(maxCarried); err != nil {
			return state{}, err
		}
		s, err := c.create(ctx, from, o.Lease)
		created = err == nil
		return s, err
	})
	switch {
	case err == nil: // the daemon has gone on with its own ledger until now
		warnings = slices.Concat(warnings, carryIn(ctx, path, o.Spent), mergeHistory(ctx, path, nil))
	case created:
		err = fmt.Errorf("%w; the new fleet is stored, so run `tokend fleet join` here", err)
	case from.closed:
		err = fmt.Errorf("%w; the old fleet is closed, so run this again", err)
	}
	return warnings, err
}

// A seed is what a new fleet starts with.
type seed struct {
	entries *shadow.Snapshot
	mirror  shadow.Mirror // of the fleet before, if there was one
	closed  bool          // that fleet takes no more edits
	hosts   []expectedHost
	usage   *Usage // nil for none
	lines   []byte // of the history
}

type expectedHost struct {
	name string
	instance
}

// closeFleet ends this host's fleet in favour of next, and puts its last state into from.
// It adds the hosts even if it then refuses, so that a forced Init expects them too.
func (s session) closeFleet(ctx context.Context, next Config, from *seed) error {
	base := stateOf(from.entries, s.settings.Fleet)
	for {
		v, err := s.observe(ctx, s.settings.Fleet, base, getAll(s.hosts()))
		ahead := errors.Is(err, errRestored) // then the local mirror is the better copy
		if err != nil && !ahead && !errors.Is(err, errClosed) {
			return err
		}
		for _, kv := range v.extra[0] {
			if i := decodeInstance(kv.Value); !i.isOn(s.settings.Member, machineID(s.settings.Member)) {
				from.hosts = append(from.hosts, expectedHost{s.hostOf(string(kv.Key)), i})
			}
		}
		if errors.Is(err, errClosed) && v.ClosedBy != s.settings.Host {
			return err
		}
		further := slices.DeleteFunc(slices.Clone(v.extra[0]), func(kv *mvccpb.KeyValue) bool {
			return ahead && decodeInstance(kv.Value).Ahead <= base.Sequence
		})
		if err := s.checkNoneAhead(further); err != nil {
			return err
		}
		if v.ClosedBy == "" {
			closed := v.head
			closed.Version, closed.ClosedBy, closed.ClosedFor = closedVersion, s.settings.Host, next.Prefix
			if err := s.putIf(ctx, v.unchanged, s.head(), encode(closed)); err != nil {
				return err
			}
			continue
		}

		from.closed = true
		if ahead {
			return nil
		}
		last, err := s.fetch(ctx, v)
		if err == nil {
			from.entries, from.mirror = last.entries, last.Mirror
			from.usage, err = s.copyUsage(ctx)
		}
		return err
	}
}

func (c *cluster) noFleet() clientv3.Cmp {
	return clientv3.Compare(clientv3.CreateRevision(c.head()), "=", 0)
}

func (c *cluster) explainTaken(err error) error {
	if errors.Is(err, errHeadMoved) {
		return fmt.Errorf("%w: %s holds a fleet under %s already; join it, or choose another prefix",
			ErrRefused, c.name, c.keys)
	}
	return err
}

// clear removes what an earlier fleet left under the prefix, which would pass
// for acknowledgements and history.
func (c *cluster) clear(ctx context.Context) error {
	// This read fails much sooner than a write if etcd is out of reach.
	if _, err := c.read(ctx, clientv3.OpGet(c.head())); err != nil {
		return err
	}
	return c.explainTaken(c.writeIf(ctx, c.noFleet(),
		clientv3.OpDelete(c.hosts(), clientv3.WithPrefix()), clientv3.OpDelete(c.logs(), clientv3.WithPrefix()),
		clientv3.OpDelete(c.usage(), clientv3.WithPrefix()), clientv3.OpDelete(c.histories(), clientv3.WithPrefix())))
}

// create stores a new fleet.
func (c *cluster) create(ctx context.Context, from seed, lease time.Duration) (state, error) {
	if err := c.putUsage(ctx, from.usage); err != nil {
		return state{}, c.explainTaken(err)
	}
	values := make(map[string]string, from.entries.Len())
	for e := range from.entries.Entries("") {
		values[e.ID()] = e.JSON()
	}
	entries, err := new(shadow.Snapshot).With(values) // as in plan
	if err != nil {
		return state{}, fmt.Errorf("cannot copy the entry %w; fix or delete it first", err)
	}
	p := plan{unchanged: c.noFleet(), after: entries, next: head{
		Version: layoutVersion, Fleet: randomID(), Lease: lease,
		Sequence: 1, Nonce: randomID(), Generation: randomID(), Digest: entries.EntriesDigest(),
	}}
	p.staged = c.putAll(p.next.Generation, entries)
	before := origin{from.mirror.Fleet, from.mirror.Sequence, from.mirror.Nonce}
	p.writes = append(p.writes, clientv3.OpPut(c.origin(), encode(before)))
	expected := make(map[string]instance) // a host may be listed several times
	for _, h := range from.hosts {
		key := c.expected(h.name, h.Member)
		expected[key] = instance{Member: h.Member, Knows: max(h.Knows, expected[key].Knows), Expected: true}
	}
	for key, i := range expected {
		p.writes = append(p.writes, clientv3.OpPut(key, encode(i)))
	}
	_, _, err = c.commit(ctx, c.withLines(p, from.lines))
	return state{p.next.mirror(), entries}, c.explainTaken(err)
}
