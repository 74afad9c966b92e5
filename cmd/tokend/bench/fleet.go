package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

const fleetTokens = 1000

func (b *bench) fleet(ctx context.Context) ([]row, error) {
	etcd, err := etcdrig.Start(b.dir, 1, nil)
	if err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, etcd.Kill)
	var plain, leased *daemon
	hosts := make([]*daemon, 3)
	for _, d := range []**daemon{&plain, &leased, &hosts[0], &hosts[1], &hosts[2]} {
		if *d, err = b.startDaemon(ctx, fleetTokens, shadow.NewSHA256Credential); err != nil {
			return nil, err
		}
	}
	err = errors.Join(
		b.enterFleet(leased, etcd, "init", "--host=leased", "--etcd-prefix=/leased", "--lease=30s"),
		b.enterFleet(hosts[0], etcd, "init", "--host=a"),
		b.enterFleet(hosts[1], etcd, "join", "--host=b", "--discard-local"),
		b.enterFleet(hosts[2], etcd, "join", "--host=c", "--discard-local"))
	if err != nil {
		return nil, err
	}

	if status, err := leased.status(ctx); err != nil || status.LeaseSeconds == 0 {
		return nil, errors.Join(errors.New("the mirror has no lease"), err)
	}
	verifying := func(d *daemon) measure {
		return b.rateOf(ctx, httpLoad(d.Socket, authPath, 32, account{secret: d.accounts[0].secret}))
	}
	rates, err := b.interleave(verifying(leased), verifying(plain))
	if err != nil {
		return nil, err
	}

	onFleet := deleting(ctx, hosts...)
	times, err := b.interleave(onFleet, deleting(ctx, plain))
	if err != nil {
		return nil, err
	}
	rows := []row{
		ratioRow("verifying from a mirror with a lease, against a plain store", rates[0], rates[1], 0.95),
		{
			what: "delete confirmed by 3 hosts, against a plain store's", value: times[0].over(times[1]), unit: "x", atMost: 4,
			detail: fmt.Sprintf("%.1f ms and %.1f ms", times[0].median(), times[1].median()),
		},
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	simulated := 0
	for _, total := range []int{100, 1000} {
		for ; simulated < total; simulated++ {
			if err := simulateHost(ctx, etcd, fmt.Sprint("simulated-", simulated)); err != nil {
				return nil, err
			}
		}
		times, err := b.interleave(onFleet)
		if err != nil {
			return nil, err
		}
		rows = append(rows, row{what: fmt.Sprintf("delete confirmed by those and %d simulated hosts", total), value: times[0].median(), unit: "ms"})
	}
	return rows, nil
}

// enterFleet runs "fleet init" or "fleet join" with those arguments, and starts sync.
func (b *bench) enterFleet(d *daemon, etcd etcdrig.Cluster, args ...string) error {
	if _, err := d.Run("", append([]string{"fleet", "--etcd", etcd.URLs()}, args...)...); err != nil {
		return err
	}
	sync, err := rig.Start(d.Command("sync"), filepath.Join(d.Dir, "sync.log"))
	if err == nil {
		b.stopLater(sync)
	}
	return err
}

// deleting measures the milliseconds that one delete takes on the first host, and
// checks that every host accepts the token before it and none after.
func deleting(ctx context.Context, hosts ...*daemon) measure {
	left := hosts[0].accounts[1:]
	return func() (float64, error) {
		if len(left) == 0 {
			return 0, errors.New("more rounds than tokens")
		}
		victim := left[:1]
		left = left[1:]
		for _, h := range hosts {
			if err := h.warm(ctx, victim); err != nil {
				return 0, err
			}
		}
		began := time.Now()
		if _, err := hosts[0].Run("", "delete", victim[0].id, "--wait=1m"); err != nil {
			return 0, err
		}
		took := time.Since(began)
		for _, h := range hosts {
			err := h.warm(ctx, victim)
			if _, refused := errors.AsType[*client.RefusedError](err); !refused {
				return 0, fmt.Errorf("a deleted token was not refused: %v", err)
			}
		}
		return milliseconds(took), nil
	}
}

// simulateHost makes sync's requests for each edit, on a connection of its own,
// but writes no file and does not poll. If it fails, the next delete exits 4.
func simulateHost(ctx context.Context, etcd etcdrig.Cluster, name string) error {
	c, err := etcd.Client()
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { c.Close() })
	const headKey = "/tokend/data/head"
	own := "/tokend/hosts/" + name + "/1"
	if _, err := c.Put(ctx, own, `{"applied":0}`); err != nil {
		return err
	}
	moved := c.Watch(ctx, headKey, clientv3.WithCreatedNotify())
	<-moved
	go func() {
		for range moved {
			seen, err := c.Txn(ctx).Then(clientv3.OpGet(headKey), clientv3.OpGet(own), clientv3.OpGet("/tokend/data/log/", clientv3.WithLastKey()...)).Commit()
			var head struct {
				Sequence   uint64
				Generation string
			}
			if err != nil || json.Unmarshal(seen.Responses[0].GetResponseRange().Kvs[0].Value, &head) != nil {
				return
			}
			if _, err := c.Get(ctx, "/tokend/data/t/"+head.Generation+"/token-0", clientv3.WithRev(seen.Header.Revision)); err != nil {
				return
			}
			untouched := clientv3.Compare(clientv3.ModRevision(own), "=", seen.Responses[1].GetResponseRange().Kvs[0].ModRevision)
			if _, err := c.Txn(ctx).If(untouched).Then(clientv3.OpPut(own, fmt.Sprintf(`{"applied":%d}`, head.Sequence))).Commit(); err != nil {
				return
			}
		}
	}()
	return nil
}
