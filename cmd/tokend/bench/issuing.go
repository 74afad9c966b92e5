package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

const issuedPrefix = "cust-"

// startAdmin serves the management API for the daemon's store, and returns a client with an issuer.
func (b *bench) startAdmin(d *daemon) (*client.Admin, *rig.Process, error) {
	token, err := d.Run("", "create", "shop", "--issue-prefix", issuedPrefix, "--issue-scope", "read")
	if err != nil {
		return nil, nil, err
	}
	socket := filepath.Join(d.Dir, "admin.sock")
	process, err := rig.Start(d.Command("admin", "--admin-socket", socket), filepath.Join(d.Dir, "admin.log"))
	if err != nil {
		return nil, nil, err
	}
	b.stopLater(process)
	c := client.New(socket)
	b.cleanups = append(b.cleanups, c.Close)
	return client.NewAdmin(c, token), process, process.WaitListening("unix", socket)
}

func (b *bench) apiCreates(ctx context.Context) ([]row, error) {
	const tokens = 10_000
	d, err := b.startDaemon(ctx, tokens, shadow.NewSHA256Credential)
	if err != nil {
		return nil, err
	}
	admin, _, err := b.startAdmin(d)
	if err != nil {
		return nil, err
	}
	rateOf := func(clients int) measure {
		return func() (float64, error) {
			if _, err := admin.Create(ctx, "", client.TokenFields{}); err != nil { // reads the store, which the last round has changed
				return 0, err
			}
			var created atomic.Int64
			var group errgroup.Group
			began := time.Now()
			for range clients {
				group.Go(func() (err error) {
					// The count keeps a long round below the issuer's max.
					for err == nil && time.Since(began) < b.span && created.Load() < tokens/2 {
						_, err = admin.Create(ctx, "", client.TokenFields{Scopes: []string{"read"}})
						created.Add(1)
					}
					return err
				})
			}
			if err := group.Wait(); err != nil {
				return 0, err
			}
			return float64(created.Load()) / time.Since(began).Seconds(), removeIssued(ctx, d.File, int(created.Load())+1)
		}
	}
	rates, err := b.interleave(rateOf(32), rateOf(1))
	if err != nil {
		return nil, err
	}
	return []row{ratioRow("32 clients against one", rates[0], rates[1], 10)}, nil
}

// removeIssued brings the store back to its size, and checks that it held every token created.
func removeIssued(ctx context.Context, file string, created int) error {
	return shadow.Edit(ctx, file, func(d *shadow.Draft) error {
		store, err := d.Snapshot()
		if err != nil {
			return err
		}
		var ids []string
		for e := range store.From(issuedPrefix) {
			if !strings.HasPrefix(e.ID(), issuedPrefix) {
				break
			}
			ids = append(ids, e.ID())
		}
		if len(ids) != created {
			return fmt.Errorf("%d tokens were created, but the store has %d", created, len(ids))
		}
		for _, id := range ids {
			if err := d.Delete(id); err != nil {
				return err
			}
		}
		return nil
	})
}

func (b *bench) apiEdits(ctx context.Context) ([]row, error) {
	const connections, edits = 64, 50
	d, err := b.startDaemon(ctx, connections, defaultArgon2id)
	if err != nil {
		return nil, err
	}
	admin, _, err := b.startAdmin(d)
	if err != nil {
		return nil, err
	}
	if err := d.warm(ctx, d.accounts); err != nil {
		return nil, err
	}
	flood := httpLoad(d.Socket, authPath, connections, d.accounts...)

	// p95Of times 50 edits one after another, in the flood or not.
	p95Of := func(flooded bool, edit func(id string) error) measure {
		return func() (float64, error) {
			var times series
			work := func() error {
				for i := range edits {
					began := time.Now()
					if err := edit(fmt.Sprint(issuedPrefix, i)); err != nil {
						return err
					}
					times = append(times, milliseconds(time.Since(began)))
				}
				return nil
			}
			var err error
			if flooded {
				_, err = flood.during(ctx, work)
			} else {
				err = work()
			}
			if err != nil {
				return 0, err
			}
			return times.quantile(0.95), nil
		}
	}
	create := func(id string) error {
		_, err := admin.Create(ctx, id, client.TokenFields{Scopes: []string{"read"}})
		return err
	}
	remove := func(id string) error { return admin.Delete(ctx, id) }

	// Each delete needs its create, so the order is fixed. Round zero only warms up.
	measures := []measure{p95Of(true, create), p95Of(true, remove), p95Of(false, create), p95Of(false, remove)}
	p95 := make([]series, len(measures))
	for round := range b.rounds + 1 {
		for i, m := range measures {
			value, err := m()
			if err != nil {
				return nil, err
			}
			if round > 0 {
				p95[i] = append(p95[i], value)
			}
		}
	}
	var rows []row
	for i, verb := range []string{"create", "delete"} {
		flooded, idle := p95[i], p95[i+2]
		rows = append(rows, row{
			what: verb + ", p95 in the flood against idle", value: flooded.over(idle), unit: "x", atMost: 2,
			detail: fmt.Sprintf("%.1f ms and %.1f ms", flooded.median(), idle.median()),
		})
	}
	return rows, nil
}
