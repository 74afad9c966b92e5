package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

const (
	bulkStore, bulkRevoked = 100_000, 3100
	applicationPause       = time.Second / 2
)

// fleetBulk revokes many tokens in one command, alone and while an application creates tokens.
func (b *bench) fleetBulk(ctx context.Context) ([]row, error) {
	etcd, err := etcdrig.Start(b.dir, 1, nil)
	if err != nil {
		return nil, err
	}
	b.cleanups = append(b.cleanups, etcd.Kill)
	d, err := b.startDaemon(ctx, bulkStore, shadow.NewSHA256Credential)
	if err != nil {
		return nil, err
	}
	issuer, err := d.Run("", "create", "issuer", "--scheme=sha256", "--issue-prefix=cust-")
	if err != nil {
		return nil, err
	}
	if err := b.enterFleet(d, etcd, "init", "--host=a"); err != nil {
		return nil, err
	}
	socket := filepath.Join(d.Dir, "admin.sock")
	admin, err := rig.Start(d.Command("admin", "--admin-socket", socket), filepath.Join(d.Dir, "admin.log"))
	if err != nil {
		return nil, err
	}
	b.stopLater(admin)
	if err := admin.WaitListening("unix", socket); err != nil {
		return nil, err
	}
	application := client.NewAdmin(client.New(socket), issuer)
	create := func() error {
		_, err := application.Create(ctx, "", client.TokenFields{})
		return err
	}

	left := d.accounts
	alone := func() (float64, error) {
		if len(left) < bulkRevoked {
			return 0, errors.New("more rounds than tokens")
		}
		victims, args := left[:bulkRevoked], []string{"delete", "--wait=1m"}
		left = left[bulkRevoked:]
		for _, a := range victims {
			args = append(args, a.id)
		}
		began := time.Now()
		if _, err := d.Run("", args...); err != nil {
			return 0, err
		}
		took := time.Since(began)
		if _, refused := errors.AsType[*client.RefusedError](d.warm(ctx, victims[bulkRevoked-1:])); !refused {
			return 0, errors.New("a deleted token was not refused")
		}
		return milliseconds(took), nil
	}
	beside := func() (float64, error) {
		if err := create(); err != nil { // the application has caught up with the last round
			return 0, err
		}
		running, stop := context.WithCancel(ctx)
		failure := make(chan error, 1)
		go func() {
			var err error
			// Its first create comes at once, so that even a quick revocation meets one.
			for tick := time.Tick(applicationPause); err == nil && running.Err() == nil; <-tick {
				err = create()
			}
			failure <- err
		}()
		took, err := alone()
		stop()
		return took, errors.Join(err, <-failure)
	}
	times, err := b.interleave(beside, alone)
	if err != nil {
		return nil, err
	}
	return []row{{
		what: "beside two creates a second, against alone", value: times[0].over(times[1]), unit: "x", atMost: 2,
		detail: fmt.Sprintf("%.0f ms and %.0f ms", times[0].median(), times[1].median()),
	}}, nil
}
