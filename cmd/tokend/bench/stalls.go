package main

import (
	"bytes"
	"context"
	"errors"
	"net"
	"strconv"
	"sync"
	"time"
)

// stalls measures what three bad neighbours cost. In the run that it is compared
// with, the same hashing goes to a daemon of its own, and so still takes its core.
func (b *bench) stalls(ctx context.Context) ([]row, error) {
	d, err := b.startDaemon(ctx, 1, defaultArgon2id, "--guess-rate", "0")
	other, otherErr := b.startDaemon(ctx, 1, defaultArgon2id, "--guess-rate", "0")
	if err := errors.Join(err, otherErr); err != nil {
		return nil, err
	}
	if err := errors.Join(d.addChosenSecret(), other.addChosenSecret()); err != nil {
		return nil, err
	}
	guesses := 0
	whileHashing := func(at *daemon, work func() error) error {
		guesser := load{socket: at.Socket, connections: 1, check: httpStatus("401"), request: func(buf []byte, _ int) []byte {
			guesses++
			return httpRequest(buf, authPath, account{chosenID, "guess-" + strconv.Itoa(guesses)})
		}}
		_, err := guesser.during(ctx, work)
		return err
	}
	valid := httpLoad(d.Socket, authPath, 32, d.bearer())
	disturbed := &contender{load: valid, around: func(measurement func() error) error {
		return whileHashing(d, func() error { return d.withSlowClients(measurement) })
	}}
	alone := &contender{load: valid, around: func(measurement func() error) error { return whileHashing(other, measurement) }}
	if err := b.compare(ctx, disturbed, alone); err != nil {
		return nil, err
	}
	return []row{disturbed.against(alone, "against the same hashing on a daemon of its own", 0.8)}, nil
}

// withSlowClients runs work while one client sends requests and reads nothing,
// and another sends a request that never ends, a byte each millisecond.
func (d *daemon) withSlowClients(work func() error) error {
	var senders sync.WaitGroup
	defer senders.Wait()
	requests := bytes.Repeat(httpRequest(nil, authPath, d.bearer()), 100)
	for _, texts := range [][2][]byte{{requests, requests}, {[]byte("GET /v1/auth HTTP/1.1\r\nCookie: "), []byte("c")}} {
		c, err := net.Dial("unix", d.Socket)
		if err != nil {
			return err
		}
		defer c.Close()
		senders.Go(func() {
			for text := texts[0]; ; text = texts[1] {
				if _, err := c.Write(text); err != nil {
					return
				}
				time.Sleep(time.Millisecond)
			}
		})
	}
	return work()
}
