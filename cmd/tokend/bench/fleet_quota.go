package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/shadow/secret"
	"github.com/tokend/tokend/verifycache"
)

// reportCredit is how far sync lets a host run ahead of its budget.
const reportCredit = 10 * time.Minute

// A meteredFleet has three real hosts, and then simulated ones too.
type meteredFleet struct {
	*bench
	etcd   etcdrig.Cluster
	client *clientv3.Client
	hosts  []*daemon
	// spenders has a function for each host, which makes one request and gives its reason.
	spenders []func(token string) (reason verifycache.Reason, final bool)
	deleting measure

	stores  []string           // of all hosts
	batches [2][][]fleet.Count // of the month, and of last use
	reports int                // so far
}

func (b *bench) fleetQuota(ctx context.Context) ([]row, error) {
	f, err := b.startMeteredFleet(ctx)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(ctx) // which ends the simulated hosts
	defer stop()
	var all []row
	for _, simulated := range []int{0, 100} {
		for n := range simulated {
			if err := f.simulate(ctx, fmt.Sprint("simulated-", n)); err != nil {
				return nil, err
			}
		}
		for _, take := range []func(context.Context) (row, error){f.verdictRow, f.writesRow, f.growthRow, f.deleteRow} {
			r, err := take(ctx)
			if err != nil {
				return nil, err
			}
			r.what = fmt.Sprintf("%d hosts: %s", len(f.spenders), r.what)
			all = append(all, r)
		}
	}
	return all, nil
}

func (b *bench) startMeteredFleet(ctx context.Context) (f *meteredFleet, err error) {
	f = &meteredFleet{bench: b}
	if f.etcd, err = etcdrig.Start(b.dir, 1, nil); err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, f.etcd.Kill)
	if f.client, err = f.etcd.Client(); err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, func() { f.client.Close() })
	for i, verb := range [][]string{{"init"}, {"join", "--discard-local"}, {"join", "--discard-local"}} {
		d, err := b.startDaemon(ctx, 100, shadow.NewSHA256Credential)
		if err == nil {
			err = b.enterFleet(d, f.etcd, append(verb, fmt.Sprint("--host=real-", i))...)
		}
		if err != nil {
			return nil, err
		}
		f.stores = append(f.stores, d.File)
		c := client.New(d.Socket)
		b.cleanups = append(b.cleanups, c.Close)
		f.hosts, f.spenders = append(f.hosts, d), append(f.spenders, func(token string) (verifycache.Reason, bool) {
			_, err := c.Verify(ctx, "", token)
			if quota, ok := errors.AsType[*client.QuotaError](err); ok {
				return verifycache.QuotaSpent, quota.RetryAfter == 0
			} else if err != nil {
				return verifycache.Unavailable, false
			}
			return verifycache.Accepted, false
		})
	}
	f.deleting = deleting(ctx, f.hosts...)
	if _, err := f.deleting(); err != nil { // which waits until every sync runs
		return nil, err
	}

	// These are the rows that a host reports when each of 100,000 tokens has been used.
	var rows [2][]fleet.Count
	now := time.Now().Unix()
	for i := range b.large(100_000) {
		id, requests, last := fmt.Sprint("token-", i), 1+rand.Int64N(1000), now-rand.Int64N(60)
		key, _ := secret.Key(secret.Generate())
		rows[0] = append(rows[0], fleet.Count{ID: id, Requests: requests, Cost: requests, Note: "read write"})
		rows[1] = append(rows[1], fleet.Count{
			ID: id, Part: fmt.Sprint(now - rand.Int64N(1e7)), Requests: requests, First: now, Last: last,
			Note: fmt.Sprintf("10.%d.%d.%d", rand.N(256), rand.N(256), rand.N(256)), Secrets: map[string]int64{string(key): last},
		})
	}
	for i := range rows {
		f.batches[i] = slices.Collect(fleet.Batches(rows[i]))
	}
	_, err = f.report(ctx, 1) // to fill the shards
	return f, err
}

// simulate runs a host's sync and its verifier in this process.
func (f *meteredFleet) simulate(ctx context.Context, name string) error {
	path := filepath.Join(f.dir, name)
	config := fleet.Config{Endpoints: []string{f.etcd.URLs()}, Prefix: "/tokend", Host: name}
	if _, err := fleet.Join(ctx, path, config, fleet.JoinOptions{}); err != nil {
		return err
	}
	store, err := shadow.Open(path, shadow.Options{})
	if err != nil {
		return err
	}
	f.stores = append(f.stores, path)
	ledger := &simulatedLedger{Ledger: fleet.OpenLedger(path)}
	verifier := verifycache.New(store, verifycache.Options{Ledger: ledger})
	var running sync.WaitGroup
	running.Go(func() { _ = fleet.Sync(ctx, path, fleet.SyncOptions{}) }) // if it fails, the next delete exits 4
	running.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			accounts, _ := ledger.Recalled(ctx) // if it fails, the quota is not spent exactly
			for _, account := range accounts {
				verifier.ReturnGrant(account)
			}
		}
	})
	f.cleanups = append(f.cleanups, func() { running.Wait(); store.Close() })
	f.spenders = append(f.spenders, func(token string) (verifycache.Reason, bool) {
		verdict := verifier.Verify(ctx, "", []byte(token))
		return verdict.Reason, verdict.Reason == verifycache.QuotaSpent && verdict.Limit.RetryAfter == 0
	})
	return nil
}

// A simulatedLedger asks its fleet as a daemon does, but keeps no database.
type simulatedLedger struct {
	*fleet.Ledger
	turn int64
}

func (l *simulatedLedger) Grant(ctx context.Context, asks []verifycache.Ask) (grants []verifycache.Grant, err error) {
	l.turn++
	var numbered []fleet.Ask
	for _, ask := range asks {
		numbered = append(numbered, fleet.Ask{Ask: ask, Turn: l.turn})
	}
	answers, err := l.Ledger.Grant(ctx, numbered)
	for _, answer := range answers {
		grants = append(grants, answer.Grant)
	}
	return grants, err
}

// create adds a token with a quota, and returns once every host has it.
func (f *meteredFleet) create(quota int) (id, token string, err error) {
	id = fmt.Sprint("metered-", quota, "-", len(f.spenders))
	token, err = f.hosts[0].Run("", "create", id, "--scheme=sha256", fmt.Sprint("--quota=", quota, "/total"))
	if err == nil {
		_, err = f.hosts[0].Run("", "fleet", "status", "--wait=1m")
	}
	return id, token, err
}

func (f *meteredFleet) verdictRow(ctx context.Context) (row, error) {
	_, token, err := f.create(1e12)
	if err != nil {
		return row{}, err
	}
	d := f.hosts[0]
	metered := d.under(httpLoad(d.Socket, authPath, 32, account{secret: token}))
	plain := d.under(httpLoad(d.Socket, authPath, 32, d.bearer()))
	if err := f.compare(ctx, metered, plain); err != nil {
		return row{}, err
	}
	return metered.against(plain, "a verdict under a quota, against a plain one", 0.9), nil
}

// writesRow spends a whole quota through all hosts at once.
func (f *meteredFleet) writesRow(ctx context.Context) (row, error) {
	quota := 100_000
	if f.rounds == 1 {
		quota = 1000
	}
	id, token, err := f.create(quota)
	if err != nil {
		return row{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	var accepted atomic.Int64
	var clients sync.WaitGroup
	for _, spend := range f.spenders {
		clients.Go(func() {
			for reason, final := spend(token); !final && ctx.Err() == nil; reason, final = spend(token) {
				if reason == verifycache.Accepted {
					accepted.Add(1)
				} else {
					time.Sleep(100 * time.Millisecond)
				}
			}
		})
	}
	clients.Wait()
	stored, err := f.client.Get(ctx, "/tokend/usage/quota/total/"+id)
	if err != nil || accepted.Load() != int64(quota) {
		return row{}, errors.Join(fmt.Errorf("%d were accepted of a quota of %d", accepted.Load(), quota), err)
	}
	writes := stored.Kvs[0].Version
	return row{
		what: "etcd's writes for each 1,000 requests", value: 1000 * float64(writes) / float64(quota),
		detail: fmt.Sprintf("%d to spend exactly a quota of %d", writes, quota),
	}, nil
}

// report has the next host send the rows of one shard in every so many, through its sync. It
// returns how long that host's budget takes to pay for them, if it had sent nothing before.
func (f *meteredFleet) report(ctx context.Context, every int) (cost time.Duration, err error) {
	host := f.reports % len(f.stores)
	f.reports++
	ledger, r := fleet.OpenLedger(f.stores[host]), fleet.Report{Reporter: fmt.Sprint("bench", host)}
	began := time.Now()
	receipt, err := ledger.Report(ctx, r)
	for i, month := range []string{began.UTC().Format("2006-01"), ""} {
		for n, batch := range f.batches[i] {
			if r.Number, r.Month, r.Counts = receipt.Number+1, month, batch; err == nil && n%every == 0 {
				receipt, err = ledger.Report(ctx, r)
			}
		}
	}
	return receipt.NotBefore.Add(reportCredit).Sub(began), err
}

// growthRow measures what a quarter of one host's report adds to etcd, and for how long sync then
// has that host wait. From those it works out an hour in which all hosts report as often as they may.
func (f *meteredFleet) growthRow(ctx context.Context) (row, error) {
	const parts = 4 // in a large fleet, a whole report is more than a host may send at once
	used := func() (float64, error) {
		time.Sleep(300 * time.Millisecond) // etcd writes its database every 100 ms
		status, err := f.client.Status(ctx, f.etcd.URLs())
		if err != nil {
			return 0, err
		}
		return float64(status.DbSizeInUse) / (1 << 20), nil
	}
	f.reports = len(f.stores) - 1 // a host that has not reported yet
	before, beforeErr := used()
	cost, err := f.report(ctx, parts)
	after, afterErr := used()
	each, every := parts*(after-before), max(parts*cost, time.Minute)
	return row{
		what: "etcd's growth in an hour with 100,000 tokens in use", unit: "MiB", atMost: 512,
		value:  float64(len(f.stores)) * each * float64(time.Hour+reportCredit) / float64(every),
		detail: fmt.Sprintf("from %.1f MiB for one host's report, every %v", each, every.Round(time.Second)),
	}, errors.Join(beforeErr, err, afterErr)
}

// deleteRow times deletes while the hosts report in turn without a pause, and one takes grants.
func (f *meteredFleet) deleteRow(ctx context.Context) (row, error) {
	id, _, err := f.create(1e13)
	if err != nil {
		return row{}, err
	}
	ask := fleet.Ask{Ask: verifycache.Ask{Size: 1e13, Need: 1, Want: 1}}
	ask.Account = verifycache.AccountOf(id, shadow.Total, time.Now())
	ledger := fleet.OpenLedger(f.hosts[1].File)
	busy := func() (float64, error) {
		ctx, stop := context.WithCancel(ctx)
		var work errgroup.Group
		work.Go(func() (err error) {
			for err == nil {
				_, err = f.report(ctx, 16)
			}
			return err
		})
		work.Go(func() (err error) {
			for ; err == nil; time.Sleep(10 * time.Millisecond) {
				ask.Turn++
				_, err = ledger.Grant(ctx, []fleet.Ask{ask})
			}
			return err
		})
		time.Sleep(50 * time.Millisecond)
		took, err := f.deleting()
		stop()
		if workErr := work.Wait(); !errors.Is(workErr, context.Canceled) {
			err = errors.Join(err, workErr)
		}
		time.Sleep(100 * time.Millisecond) // for sync to end what it had begun
		return took, err
	}
	times, err := f.interleave(busy, f.deleting)
	if err != nil {
		return row{}, err
	}
	return row{
		what: "a delete meanwhile, against an idle fleet's", value: times[0].over(times[1]), unit: "x", atMost: 2,
		detail: fmt.Sprintf("%.0f ms and %.0f ms", times[0].median(), times[1].median()),
	}, nil
}
