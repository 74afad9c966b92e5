package manage

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A View is a [Reach] at one moment.
type View struct {
	m     *Manager
	store *shadow.Snapshot
	may   rights
	now   time.Time
}

// Read returns what is within reach now.
func (i *Reach) Read(ctx context.Context) (View, error) {
	s, err := i.m.backend.Read(ctx)
	if err != nil {
		return View{}, err
	}
	may, err := i.recheck(s.ByID)
	if err != nil {
		return View{}, err
	}
	return View{i.m, s, may, time.Now()}, nil
}

// Get returns the token or owner with that id, or nil.
func (v View) Get(kind shadow.Kind, id string) *shadow.Entry {
	if e := v.store.ByID(id); v.may.reach(e, v.now) && e.Kind() == kind {
		return e
	}
	return nil
}

// ListOptions choose one page of a list.
type ListOptions struct {
	Prefix string // only ids that start so
	After  string // only ids that sort after this one
	Owner  string // only the tokens of this owner
	Limit  int    // at most this many; zero for all
}

// List returns tokens or owners in the order of their ids. If more follow, next
// is the After of the next page.
func (v View) List(kind shadow.Kind, o ListOptions) (entries []*shadow.Entry, next string) {
	first := max(v.may.Prefix, o.Prefix, o.After)
	candidates := v.store.Entries(first)
	if o.Owner != "" {
		candidates = v.store.OwnedBy(o.Owner)
	}
	for e := range candidates {
		switch {
		case e.ID() < first:
		case !strings.HasPrefix(e.ID(), v.may.Prefix) || !strings.HasPrefix(e.ID(), o.Prefix):
			return entries, ""
		case e.ID() == o.After || e.Kind() != kind || !v.may.reach(e, v.now):
		case o.Limit > 0 && len(entries) == o.Limit:
			return entries, entries[o.Limit-1].ID()
		default:
			entries = append(entries, e)
		}
	}
	return entries, ""
}

// A UsageFilter says whose use an issuer may see: that of the tokens which are in
// its reach, or were when they were deleted.
type UsageFilter struct {
	view    View
	deleted func() (map[string]bool, error) // reads the history once, and only if a row needs it
	// Err is set if Allows could not read the history. Its answers are then incomplete.
	Err error
}

// UsageFilter returns the filter for one report.
func (v View) UsageFilter(ctx context.Context) *UsageFilter {
	return &UsageFilter{view: v, deleted: sync.OnceValues(func() (map[string]bool, error) { return v.deleted(ctx) })}
}

// Allows decides on the use of a token under an owner. lastScopes are those of its
// last use. They count only if the history does not have the token's deletion.
func (f *UsageFilter) Allows(id, owner, lastScopes string) bool {
	v := f.view
	if !strings.HasPrefix(id, v.may.Prefix) || !v.may.giveOwner(owner) {
		return false
	}
	if e := v.store.ByID(id); e != nil && e.Kind() == shadow.KindToken {
		return v.may.reach(e, v.now)
	}
	var deleted map[string]bool
	deleted, f.Err = f.deleted()
	wasInReach, recorded := deleted[id]
	return wasInReach || !recorded && f.Err == nil && v.may.giveScopes(strings.Fields(lastScopes))
}

// deleted says, for each deleted token with the prefix, whether it was in reach at the time.
func (v View) deleted(ctx context.Context) (map[string]bool, error) {
	h, err := v.m.History(ctx)
	if err != nil {
		return nil, err
	}
	inReach := make(map[string]bool)
	for l, err := range h.Lines(Filter{Prefix: v.may.Prefix, Removed: true}) {
		if err != nil {
			return nil, err
		}
		if len(l.Ended) > 0 || l.Locked { // an owner that had the id later says nothing about the token
			inReach[l.ID] = !l.Locked && l.Prefix == "" && v.may.giveOwner(l.Owner) && v.may.giveScopes(l.Scopes)
		}
	}
	return inReach, nil
}
