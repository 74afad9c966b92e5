package main

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tokend/tokend/shadow"
)

const saltLen, secretLen = 16, 32

// random counts pairs of one salt and one secret.
func (b *bench) random(ctx context.Context) ([]row, error) {
	rates, err := b.interleave(
		b.pairsPerSecond(ctx, func(pair []byte) error {
			rand.Read(pair[:saltLen])
			rand.Read(pair[saltLen:])
			return nil
		}),
		b.pairsPerSecond(ctx, func(pair []byte) error {
			rand.Read(pair[:saltLen])
			copy(pair[saltLen:], shadow.GenerateToken())
			return nil
		}),
		b.pairsPerSecond(ctx, func(pair []byte) error {
			return errors.Join(readDevRandom(pair[:saltLen]), readDevRandom(pair[saltLen:]))
		}))
	if err != nil {
		return nil, err
	}
	return []row{
		ratioRow("a salt and a whole token, against opening /dev/random for each", rates[1], rates[2], 50),
		ratioRow("(the same bytes from crypto/rand alone)", rates[0], rates[2], 0),
	}, nil
}

func readDevRandom(buf []byte) error {
	f, err := os.Open("/dev/random")
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.ReadFull(f, buf)
	return err
}

func (b *bench) pairsPerSecond(ctx context.Context, fill func(pair []byte) error) measure {
	const goroutines, batch = 10, 100
	return func() (float64, error) {
		var (
			group errgroup.Group
			pairs atomic.Int64
		)
		began := time.Now()
		for range goroutines {
			group.Go(func() error {
				pair := make([]byte, saltLen+secretLen, 128) // a cache line of its own
				for ; time.Since(began) < b.span; pairs.Add(batch) {
					for range batch {
						if err := fill(pair); err != nil {
							return err
						}
					}
				}
				return ctx.Err()
			})
		}
		err := group.Wait()
		return float64(pairs.Load()) / time.Since(began).Seconds(), err
	}
}
