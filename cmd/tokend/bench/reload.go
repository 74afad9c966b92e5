package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// stallRow compares the slowest request around a one-token edit with one read of
// the file. It writes each new file beforehand and only renames it under load, so
// that the stall is the daemon's and not that of sharing two cores with a writer.
func (b *bench) stallRow(ctx context.Context, d *daemon, l load, edits int) (row, error) {
	without, err := os.ReadFile(d.File)
	if err != nil {
		return row{}, err
	}
	token, err := d.Run("", "create", "token-7+", "--scheme", "sha256")
	if err != nil {
		return row{}, err
	}
	with, err := os.ReadFile(d.File)
	if err != nil {
		return row{}, err
	}
	ask := httpLoad(d.Socket, authPath, 1, account{secret: token})
	var stalls, reads series
	for i := range edits {
		text, status := [][]byte{without, with}[i%2], []string{"401", "200"}[i%2]
		if err := writeSynced(d.File+".next", text); err != nil {
			return row{}, err
		}
		read, err := timeRead(d.File + ".next")
		if err != nil {
			return row{}, err
		}
		var longest time.Duration
		l.observe = func(took time.Duration) { longest = max(longest, took) }
		if err := ask.settle(); err != nil {
			return row{}, err
		}
		_, err = l.during(ctx, func() error {
			time.Sleep(20 * time.Millisecond)
			defer time.Sleep(100*time.Millisecond + 10*read) // until the daemon trusts its stat again
			return os.Rename(d.File+".next", d.File)
		})
		ask.check = httpStatus(status)
		if _, askErr := ask.once(); err != nil || askErr != nil {
			return row{}, errors.Join(err, askErr)
		}
		stalls, reads = append(stalls, milliseconds(longest)), append(reads, milliseconds(read))
	}
	return row{
		what: "longest stall around an edit, against one read of the file", value: stalls.over(reads), unit: "x", atMost: 8,
		detail: fmt.Sprintf("%.1f ms and %.1f ms; the longest of all %.1f ms", stalls.median(), reads.median(), slices.Max(stalls)),
	}, nil
}

// settle asks twice with a pause between, after which the daemon has no load of the file left to do.
func (l load) settle() error {
	_, err := l.once()
	time.Sleep(50 * time.Millisecond)
	_, again := l.once()
	return errors.Join(err, again)
}

func writeSynced(path string, text []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o640)
	if err != nil {
		return err
	}
	_, err = f.Write(text)
	return errors.Join(err, f.Sync(), f.Close())
}

// timeRead reads a file through one small buffer, which is the fastest way.
func timeRead(path string) (time.Duration, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	buffer, began := make([]byte, 256<<10), time.Now()
	for err == nil {
		_, err = f.Read(buffer)
	}
	if err != io.EOF {
		return 0, err
	}
	return time.Since(began), nil
}
