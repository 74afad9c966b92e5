package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	// accountsAtOnce is how many accounts share a transaction.
	accountsAtOnce = 32
	// maxAmount is far above any quota, and low enough that no sum overflows.
	maxAmount = 1 << 53
)

// An Ask is a verifier's ask, as its host puts it to the fleet.
type Ask struct {
	verifycache.Ask
	// Earlier and Elsewhere are as in a [Spending].
	Earlier, Elsewhere int64
	// Turn rises with each call, so that an ask which was held up cannot undo a later one.
	Turn int64
}

// A Grant answers an [Ask].
type Grant struct {
	verifycache.Grant
	// Elsewhere is what the fleet has granted beyond what the ask says of its host.
	Elsewhere int64
}

// A recall names the hosts that are to return what they hold of an account.
type recall struct {
	Account verifycache.Account `json:"account"`
	Hosts   []string            `json:"hosts"`
}

// An accountChange edits the account at position i of a list, given the entry of that id at
// the fleet's head, which is nil if there is none. It may run more than once.
type accountChange func(i int, a *account, entry []byte, registered map[string]bool) (changed bool)

// updateAccounts applies change to each account by compare-and-swap. It reports for
// each whether the outcome is known.
func (u *usageServer) updateAccounts(ctx context.Context, ids []verifycache.Account,
	change accountChange,
) ([]bool, error) {
	known := make([]bool, len(ids))
	var batches errgroup.Group
	batches.SetLimit(4)
	for first := 0; first < len(ids); first += accountsAtOnce {
		batches.Go(func() error {
			for pause := time.Millisecond; ; pause = min(2*pause, retryPause) {
				// The periods of an account share a key, which a transaction can write only once.
				var left []int
				taken := make(map[string]bool)
				for i := first; i < min(first+accountsAtOnce, len(ids)); i++ {
					if key := u.account(ids[i]); !known[i] && !taken[key] {
						left, taken[key] = append(left, i), true
					}
				}
				if len(left) == 0 {
					return nil
				}
				if pause > time.Millisecond && sleep(ctx, rand.N(pause)) != nil {
					return ctx.Err()
				}
				if err := u.swapAccounts(ctx, ids, left, change, known); err != nil {
					return err
				}
			}
		})
	}
	return known, batches.Wait()
}

// swapAccounts makes one attempt at the accounts at some positions. Each has a
// condition of its own, so that a conflict fails no other.
func (u *usageServer) swapAccounts(ctx context.Context, ids []verifycache.Account, positions []int,
	change accountChange, known []bool,
) error {
	generation := *u.generation.Load()
	gets := []clientv3.Op{getAll(u.hosts())}
	for _, i := range positions {
		gets = append(gets, clientv3.OpGet(u.entries(generation)+ids[i].ID), clientv3.OpGet(u.account(ids[i])))
	}
	v, err := u.observe(ctx, u.settings.Fleet, state{}, gets...)
	if err == nil {
		err = u.checkNoneAhead(v.extra[0]) // a restored etcd has forgotten grants too
	}
	if err != nil {
		return err
	}
	if v.Generation != generation {
		u.generation.Store(&v.Generation)
		return nil
	}
	registered := u.hostNames(v.extra[0])

	var swaps []clientv3.Op
	var swapped []int
	for n, i := range positions {
		entry, _ := valueOf(v.extra[1+2*n])
		value, revision := valueOf(v.extra[2+2*n])
		var a account
		if value != nil && (json.Unmarshal(value, &a) != nil || a.Shares == nil) {
			u.problem(fmt.Errorf("%s holds an account of a quota that tokend did not write", u.name))
			known[i] = true // and change has not answered it
			continue
		}
		if known[i] = !change(i, &a, entry, registered); known[i] {
			continue
		}
		r := recall{Account: ids[i]}
		for host, s := range a.Shares {
			if s.Recalled && registered[host] {
				r.Hosts = append(r.Hosts, host)
			}
		}
		tell := clientv3.OpDelete(u.recall(ids[i]))
		if len(r.Hosts) > 0 {
			tell = clientv3.OpPut(u.recall(ids[i]), encode(r))
		}
		key := u.account(ids[i])
		writes := []clientv3.Op{clientv3.OpPut(key, encode(a)), tell}
		swaps, swapped = append(swaps, clientv3.OpTxn(untouched(key, revision), writes, nil)), append(swapped, i)
	}
	if len(swaps) == 0 {
		return nil
	}
	if err := u.checkRoom(ctx, grantsEnd); err != nil {
		return err
	}
	// The fleet that replaces a closed one would not know of these grants.
	response, err := u.txn(ctx, smallRequest, u.stillOpen(), swaps)
	if err != nil || !response.Succeeded {
		return err
	}
	for n, i := range swapped {
		known[i] = response.Responses[n].GetResponseTxn().Succeeded
	}
	return nil
}

// stillOpen holds while the head is that of this host's fleet and is not closed. It compares
// the beginning of the head alone, so that a stream of edits cannot keep grants from being written.
func (s session) stillOpen() []clientv3.Cmp {
	begins, value := fmt.Sprintf(`{"version":%d,"fleet":%q`, layoutVersion, s.settings.Fleet), clientv3.Value(s.head())
	return []clientv3.Cmp{clientv3.Compare(value, ">", begins), clientv3.Compare(value, "<", begins+"~")}
}

// grant answers a daemon's asks. One whose outcome etcd has not confirmed fails.
func (u *usageServer) grant(ctx context.Context, asks []Ask) ([]Grant, error) {
	ids := make([]verifycache.Account, len(asks))
	for i, ask := range asks {
		if ids[i] = ask.Account; !ask.wellFormed() {
			return nil, errors.New("the daemon sent a malformed ask")
		}
	}
	grants, answered := make([]Grant, len(asks)), make([]bool, len(asks))
	known, err := u.updateAccounts(ctx, ids, func(i int, a *account, entry []byte, registered map[string]bool) bool {
		ask := asks[i]
		_, listed := a.Shares[u.self.name]
		if answered[i] = false; entry == nil && (ask.Want > 0 || !listed) {
			answered[i] = ask.Want == 0 // the id has been deleted
			return false
		}
		if ask.Start > time.Now().Unix() {
			return false // to open a period that lies ahead would end the present one for all
		}
		was := encode(*a)
		g, err := a.grant(u.self, ask, sizeIn(entry, ask), registered)
		if err != nil {
			u.problem(err)
			return false
		}
		grants[i], answered[i] = g, true
		return encode(*a) != was
	})
	if err != nil {
		u.problem(err)
	}
	for i := range grants {
		if !known[i] || !answered[i] {
			grants[i] = Grant{Grant: verifycache.Grant{Failed: true}}
		}
	}
	return grants, nil
}

// wellFormed keeps a daemon that has been taken over from writing nonsense.
func (a Ask) wellFormed() bool {
	amounts := []int64{a.Spent, a.Keep - a.Spent, a.Need, a.Want - a.Need, a.Size, a.Earlier, a.Elsewhere}
	return shadow.CheckID(a.ID) == nil && slices.Min(amounts) >= 0 && slices.Max(amounts) <= maxAmount &&
		slices.Contains([]shadow.Period{shadow.Hour, shadow.Day, shadow.Month, shadow.Total}, a.Period) &&
		a.Account == verifycache.AccountOf(a.ID, a.Period, time.Unix(a.Start, 0))
}

// sizeIn returns the size of the quota in an entry's JSON. If the entry no longer
// has a quota of the ask's period, the ask's own size is the last that there was.
func sizeIn(entry []byte, ask Ask) int64 {
	var fields struct {
		Quota string `json:"quota"`
	}
	_ = json.Unmarshal(entry, &fields) // an entry that cannot be read is locked on every host
	if quota, err := shadow.ParseQuota(fields.Quota); err == nil && quota.Period == ask.Period {
		return quota.Limit
	}
	return ask.Size
}

// carryIn adds what the host's own ledger knows to that of the fleet that it has just
// joined. A failure is only a warning, since the host must follow revocations in any case.
func carryIn(ctx context.Context, path string, spent func() ([]Spending, error)) (warnings []string) {
	if spent == nil {
		return nil
	}
	err := withSession(path, func(s session) error {
		known, err := spent()
		if err != nil {
			return err
		}
		ids := make([]verifycache.Account, len(known))
		for i, s := range known {
			ids[i] = s.Account
		}
		u := newUsageServer(s, slog.New(slog.DiscardHandler))
		carry := func(i int, a *account, _ []byte, _ map[string]bool) bool {
			was := encode(*a)
			a.carry(u.self, known[i])
			return encode(*a) != was
		}
		_, err = u.updateAccounts(ctx, ids, carry)
		return err
	})
	if err != nil {
		return []string{"the fleet lacks what this host has spent of quotas; fix this and join again: " + err.Error()}
	}
	return nil
}

// recalled waits until other hosts want this one to return some grants, and says which.
func (u *usageServer) recalled(ctx context.Context) (accounts []verifycache.Account, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for moved := u.watch(ctx, u.recalls(), clientv3.WithPrefix()); ; {
		response, err := u.read(ctx, getAll(u.recalls()))
		if err != nil {
			return nil, err
		}
		for _, kv := range rangeAt(response, 0).Kvs {
			var r recall
			if json.Unmarshal(kv.Value, &r) == nil && slices.Contains(r.Hosts, u.settings.Host) {
				accounts = append(accounts, r.Account)
			}
		}
		if len(accounts) > 0 {
			return accounts, nil
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-moved:
		case <-time.After(10 * pollEvery): // in case the watch has gone silent
		}
	}
}

// valueOf returns the value and revision of the one key that a get found, or nil and zero.
func valueOf(kvs []*mvccpb.KeyValue) (value []byte, revision int64) {
	if len(kvs) == 0 {
		return nil, 0
	}
	return kvs[0].Value, kvs[0].ModRevision
}

// untouched holds while key has that revision, which is zero for a key that does not exist.
func untouched(key string, revision int64) []clientv3.Cmp {
	return []clientv3.Cmp{clientv3.Compare(clientv3.ModRevision(key), "=", revision)}
}

// hostNames returns the hosts that some instances belong to.
func (k keys) hostNames(instances []*mvccpb.KeyValue) map[string]bool {
	names := make(map[string]bool)
	for _, kv := range instances {
		names[k.hostOf(string(kv.Key))] = true
	}
	return names
}
