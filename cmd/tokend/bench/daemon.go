package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// A daemon is tokend as it runs under systemd: with metrics and last use on.
type daemon struct {
	*rig.Sandbox
	process  *rig.Process
	accounts []account
}

type hasher func(secret []byte) (shadow.Credential, error)

func defaultArgon2id(secret []byte) (shadow.Credential, error) {
	return shadow.NewCredential(secret, shadow.Cost{})
}

// startDaemon serves a new store with that many generated tokens.
func (b *bench) startDaemon(ctx context.Context, tokens int, hash hasher, flags ...string) (*daemon, error) {
	dir, err := b.scratch()
	if err != nil {
		return nil, err
	}
	d := &daemon{Sandbox: rig.NewSandbox(b.binary, dir)}
	now := time.Now().UTC().Truncate(time.Second)
	err = shadow.NewEditor(d.File).EditOrCreate(ctx, func(draft *shadow.Draft) error {
		for i := range tokens {
			a := account{fmt.Sprintf("token-%d", i), string(shadow.GenerateToken())}
			credential, err := hash([]byte(a.secret))
			if err != nil {
				return err
			}
			if _, err := draft.Put(shadow.Token{ID: a.id, Current: credential, Scopes: []string{saslService}, Created: now}); err != nil {
				return err
			}
			d.accounts = append(d.accounts, a)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if d.process, err = d.Serve(flags...); err != nil {
		return nil, err
	}
	b.stopLater(d.process)
	if err := d.warm(ctx, d.accounts[:1]); err != nil {
		return nil, err
	}
	return d, refusesWrongSecret(d.Socket, d.accounts[0])
}

func (b *bench) stopLater(p *rig.Process) {
	b.cleanups = append(b.cleanups, func() { _ = p.Stop() }) // how it ends is not measured
}

// warm asks about each account once, one after another, so that no insert is contended.
func (d *daemon) warm(ctx context.Context, accounts []account) error {
	c := client.New(d.Socket)
	defer c.Close()
	for _, a := range accounts {
		if _, err := c.Verify(ctx, a.id, a.secret); err != nil {
			return err
		}
	}
	return nil
}

func (d *daemon) status(ctx context.Context) (client.Status, error) {
	c := client.New(d.Socket)
	defer c.Close()
	return c.Status(ctx)
}

// awaitSave waits until the daemon has saved all usage up to since, which takes a minute at most.
func (d *daemon) awaitSave(ctx context.Context, since time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		if h, err := (usage.Reader{Dir: d.StateDir}).Activity("", ""); err == nil && h.Saved.After(since) {
			return nil
		}
	}
	return fmt.Errorf("waiting for last use to be saved: %w", ctx.Err())
}

// peakMemory reports the most that a process has had resident since it started.
func peakMemory(process *rig.Process, what string, atMost float64) (row, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.Pid()))
	if err != nil {
		return row{}, err
	}
	var kib float64
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(peak, &kib)
	return row{what: what, value: kib / 1024, unit: "MiB", atMost: atMost}, err
}
