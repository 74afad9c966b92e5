package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// A full etcd refuses revocations too, so the last of its space is kept for
// them. These are percentages of its quota.
const (
	revocationsOnly = 80
	operatorsOnly   = 90 // beyond this, not even an issuer's revocations go through
)

const (
	// budgetShare is the part of etcd's quota that one issuer may write in an
	// hour, which is how long the manual has etcd keep its history.
	budgetShare = 16

	// What an edit costs etcd besides its entries, roughly, in bytes.
	changeCost = 500 // the key, and the id's line of history
	commitCost = 700 // the head and the log's record
	hostCost   = 300 // an acknowledgement

	healthMaxAge = time.Second
)

// knownFeatures is the last of the features that this release knows.
const knownFeatures = 1

// features are what a release has added to entries. An older host locks an entry
// that uses one, and its management API then cannot find that entry to revoke it.
// A kept prefix is not among them: it is no token, and revoking an issuer makes one.
var features = []struct {
	name   string
	since  int
	usedBy func(shadow.Token) bool
}{
	{"owners", 1, func(t shadow.Token) bool { return t.Kind == shadow.KindOwner || t.Owner != "" }},
	{"quotas", 1, func(t shadow.Token) bool { return t.Quota != shadow.Quota{} }},
	{"sha512", 1, func(t shadow.Token) bool {
		isSHA512 := func(c shadow.Credential) bool { return c.Hash.Scheme() == "foreign-sha512" }
		return isSHA512(t.Current) || slices.ContainsFunc(t.Previous, isSHA512)
	}},
}

// limits are what one Backend remembers in order to keep etcd from filling up.
type limits struct {
	mu        sync.Mutex
	health    health // with what this Backend has written since
	checkedAt time.Time
	// paidAt is when each issuer's writes are paid off, at one budget an hour.
	paidAt map[string]time.Time
}

// An admission decides which changes may go into one attempt at an edit.
type admission struct {
	*cluster
	limits    *limits
	instances int
	older     [knownFeatures + 1][]string // for each feature's number, the hosts that lack it
	space     func() health               // asks etcd once at most

	costs   map[string]int // of the admitted changes, by issuer; "" is the operator
	total   int
	revokes bool // one of them is a revocation
}

func (l *limits) newAdmission(ctx context.Context, c *cluster, instances []*mvccpb.KeyValue) *admission {
	space := sync.OnceValue(func() health { return l.space(ctx, c) })
	a := &admission{cluster: c, limits: l, instances: len(instances), space: space, costs: make(map[string]int)}
	for _, kv := range instances {
		// A retired instance is what an upgrade leaves behind, so it says nothing of its host.
		i := decodeInstance(kv.Value)
		for n := knownFeatures; n > max(i.Knows, 0) && !i.Retired; n-- {
			a.older[n] = slices.Compact(append(a.older[n], c.hostOf(string(kv.Key))))
		}
	}
	return a
}

// space returns how full etcd is. If etcd does not say, the last figures stand.
func (l *limits) space(ctx context.Context, c *cluster) health {
	l.mu.Lock()
	stale := time.Since(l.checkedAt) > healthMaxAge
	h := l.health
	l.mu.Unlock()
	if !stale {
		return h
	}
	h.quota = cmp.Or(h.quota, defaultQuota)
	if m, err := c.choose(ctx); err == nil {
		if now, err := c.inspect(ctx, m); err == nil {
			h = now
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.health, l.checkedAt = h, time.Now()
	return h
}

// admit refuses changes that a host could not read, or that could leave no room
// for a revocation. The issuer is empty for an operator, whose revocations always pass.
func (a *admission) admit(issuer string, changes []shadow.Change) error {
	if err := a.checkFeatures(changes); err != nil {
		return err
	}
	cost := 0
	if a.costs[issuer] == 0 {
		cost = commitCost + hostCost*a.instances
	}
	for _, c := range changes {
		if cost += changeCost + len(c.ID); c.New != nil {
			cost += len(c.New.JSON())
		}
	}
	revokes := manage.IsRevocation(issuer, changes)
	var err error
	switch {
	case revokes && issuer != "":
		err = a.checkRoom(operatorsOnly, cost)
	case !revokes:
		err = cmp.Or(a.checkBudget(issuer), a.checkRoom(revocationsOnly, cost))
	}
	if err == nil {
		a.costs[issuer], a.total, a.revokes = a.costs[issuer]+cost, a.total+cost, a.revokes || revokes
	}
	return err
}

// admitStaged checks that there is room for a second copy of all entries.
func (a *admission) admitStaged(size int) error {
	if !a.revokes {
		return a.checkRoom(revocationsOnly, size)
	}
	if a.space().exceeds(operatorsOnly, size) {
		return fmt.Errorf("%s has no room for so large an edit; revoke fewer tokens at a time", a.name)
	}
	return nil
}

func (a *admission) checkRoom(percent int64, cost int) error {
	if a.space().exceeds(percent, a.total+cost) {
		return fmt.Errorf("this edit would take %s past %d%% of its space, and the rest is kept for revocations: "+
			"compact and defragment it, or raise its quota", a.name, percent)
	}
	return nil
}

// checkBudget lets an issuer run up to an hour of its budget ahead.
func (a *admission) checkBudget(issuer string) error {
	if issuer == "" {
		return nil
	}
	pending := a.timeToPay(a.costs[issuer])
	a.limits.mu.Lock()
	defer a.limits.mu.Unlock()
	if owed := max(time.Until(a.limits.paidAt[issuer]), 0) + pending; owed > time.Hour {
		return &manage.BudgetError{RetryAfter: owed - time.Hour}
	}
	return nil
}

func (a *admission) timeToPay(cost int) time.Duration {
	return time.Duration(float64(time.Hour) * budgetShare * float64(cost) / float64(a.space().quota))
}

// charge counts the admitted changes, once they are stored. They share the bytes
// that were staged in proportion to their size.
func (a *admission) charge(staged int) {
	owed := make(map[string]time.Duration)
	for issuer, cost := range a.costs {
		if issuer != "" {
			owed[issuer] = a.timeToPay(cost + int(int64(staged)*int64(cost)/int64(a.total)))
		}
	}
	l, now := a.limits, time.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.health.used += int64(a.total + staged)
	for issuer, d := range owed {
		l.paidAt[issuer] = now.Add(max(l.paidAt[issuer].Sub(now), 0) + d)
	}
}

// checkFeatures refuses to give an entry a feature that some host does not know.
func (a *admission) checkFeatures(changes []shadow.Change) error {
	for _, f := range features {
		gains := func(c shadow.Change) bool {
			return c.New != nil && f.usedBy(c.New.Token()) && (c.Old == nil || !f.usedBy(c.Old.Token()))
		}
		if older := a.older[f.since]; len(older) > 0 && slices.ContainsFunc(changes, gains) {
			return fmt.Errorf("%w, which does not know %s: upgrade %s first",
				manage.ErrOlderHost, f.name, strings.Join(older, ", "))
		}
	}
	return nil
}
