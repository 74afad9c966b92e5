package manage

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
)

// maxCounts bounds the issuers whose counts are kept, since each holds a snapshot.
const maxCounts = 64

// A reach is the set of entries that an issuer may read and change.
type reach struct{ shadow.Issuer }

// includes reports whether e, which may be nil, is within reach.
func (r reach) includes(e *shadow.Entry, now time.Time) bool {
	return r.fits(e) && e.Fault(now) == nil
}

// fits is the part of includes that does not depend on the time.
func (r reach) fits(e *shadow.Entry) bool {
	if e == nil || !strings.HasPrefix(e.ID(), r.Prefix) {
		return false
	}
	for scope := range strings.FieldsSeq(e.Scopes()) {
		if !slices.Contains(r.Scopes, scope) {
			return false
		}
	}
	_, isIssuer := e.Issuer()
	return !isIssuer
}

// reachCounts has a count for each issuer that has lately created a token. It
// needs no lock: only changes use it, and those run one at a time.
type reachCounts struct {
	byIssuer map[string]*reachCount
	base     *shadow.Snapshot // what the present write started from
	changed  int              // how many ids it has changed so far
}

// checkRoom fails if the issuer with that id reaches as many entries as it may.
func (counts *reachCounts) checkRoom(d *shadow.Draft, id string, r reach) error {
	limit, now := r.Max, time.Now()
	if counts.base.Len()+counts.changed < limit {
		return nil
	}
	c := counts.byIssuer[id]
	if c == nil || c.reach.Prefix != r.Prefix || !slices.Equal(c.reach.Scopes, r.Scopes) {
		if counts.byIssuer == nil || len(counts.byIssuer) >= maxCounts {
			counts.byIssuer = make(map[string]*reachCount)
		}
		c = countReach(counts.base, r, now)
		counts.byIssuer[id] = c
	}
	// The draft is counted exactly only if this write could have reached the limit.
	if c.at(counts.base, now)+len(c.locked)+counts.changed < limit {
		return nil
	}
	s, err := d.Snapshot()
	if err == nil && c.at(s, now) >= limit {
		err = fmt.Errorf("%w: this issuer has reached its max of %d tokens", ErrForbidden, limit)
	}
	return err
}

// A reachCount counts a reach once, and then follows the changes to the store,
// so that one create does not decode every entry under the prefix.
type reachCount struct {
	reach    reach
	snapshot *shadow.Snapshot
	unlocked int
	// locked has the entries that would be in reach but for a fault. Time alone
	// can unlock one, so they are checked at every count.
	locked map[string]*shadow.Entry
}

func countReach(s *shadow.Snapshot, r reach, now time.Time) *reachCount {
	c := &reachCount{reach: r, snapshot: s, locked: make(map[string]*shadow.Entry)}
	for e := range s.From(r.Prefix) {
		if !strings.HasPrefix(e.ID(), r.Prefix) {
			break
		}
		c.add(e, now)
	}
	return c
}

// at returns the number of entries of s that are within reach.
func (c *reachCount) at(s *shadow.Snapshot, now time.Time) int {
	for _, change := range shadow.Changes(c.snapshot, s) {
		if c.locked[change.ID] != nil {
			delete(c.locked, change.ID)
		} else if c.reach.fits(change.Old) {
			c.unlocked--
		}
		c.add(change.New, now)
	}
	c.snapshot = s
	n := c.unlocked
	for _, e := range c.locked {
		if e.Fault(now) == nil {
			n++
		}
	}
	return n
}

func (c *reachCount) add(e *shadow.Entry, now time.Time) {
	switch {
	case c.reach.includes(e, now):
		c.unlocked++
	case c.reach.fits(e):
		c.locked[e.ID()] = e
	}
}
