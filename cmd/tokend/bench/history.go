package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// history times whole commands with no history and with a full one. No daemon runs.
func (b *bench) history(context.Context) ([]row, error) {
	keys := b.large(100_000)
	const (
		fullSize  = 248 << 20 // where the next edit that is no revocation trims it
		roomySize = 224 << 20 // leaves room for the import's lines
	)
	none, full := historyStore{rig.NewSandbox(b.binary, b.dir)}, historyStore{rig.NewSandbox(b.binary, b.dir)}
	full.File += "-full"
	earlier, later := keyTable("old", keys), keyTable("new", keys)

	// The full history repeats the lines of a real import and deletion.
	ids := []string{"delete"}
	for i := range keys / 4 {
		ids = append(ids, fmt.Sprint("old", i))
	}
	if err := cmp.Or(full.run(earlier, "import", "-", "--from", "csv"), full.run(nil, ids...)); err != nil {
		return nil, err
	}
	lines, err := os.ReadFile(full.File + ".history")
	if err != nil {
		return nil, err
	}
	lines = bytes.Repeat(lines, fullSize/len(lines)+1)
	// reset leaves a store with those keys, and size bytes of history.
	reset := func(s historyStore, table []byte, size int) error {
		os.Remove(s.File)
		os.Remove(s.File + ".history")
		err := s.run(table, "import", "-", "--from", "csv")
		if os.Remove(s.File + ".history"); err != nil || size == 0 {
			return err
		}
		return writeSynced(s.File+".history", lines[:bytes.LastIndexByte(lines[:size], '\n')+1])
	}

	few := keyTable("few", max(1000, 20*b.rounds))
	if err := cmp.Or(reset(none, few, 0), reset(full, few, fullSize)); err != nil {
		return nil, err
	}
	deleteFrom := func(s historyStore) measure {
		deleted := 0
		return func() (total float64, err error) {
			const times = 10
			for range times {
				deleted++
				took, runErr := s.timed(nil, "delete", fmt.Sprint("few", deleted))
				total, err = total+took/times, cmp.Or(err, runErr)
			}
			return total, err
		}
	}
	read := func() (float64, error) {
		took, err := timeRead(full.File + ".history")
		return milliseconds(took), err
	}
	lookUp := func(s historyStore, id string) measure {
		return func() (float64, error) { return s.timed(nil, "history", id) }
	}
	small, err := b.interleave(deleteFrom(none), deleteFrom(full), lookUp(none, "few0"), lookUp(full, "old7"), read)
	if err != nil {
		return nil, err
	}
	importWith := func(size int) measure {
		return func() (float64, error) {
			if err := reset(full, keyTable("few", 1), size); err != nil {
				return 0, err
			}
			return full.timed(later, "import", "-", "--from", "csv")
		}
	}
	imports, err := b.interleave(importWith(0), importWith(roomySize), importWith(fullSize))
	if err != nil {
		return nil, err
	}

	oneRead := small[4].median()
	extraReads := func(what string, with, without series) row {
		return row{
			what: what, value: (with.median() - without.median()) / oneRead, unit: "reads", atMost: 10,
			detail: fmt.Sprintf("%.0f ms and %.0f ms", with.median(), without.median()),
		}
	}
	return []row{
		{
			what: "delete, against an all but empty history", value: small[1].over(small[0]), unit: "x", atMost: 1.2,
			detail: fmt.Sprintf("%.1f ms and %.1f ms", small[1].median(), small[0].median()),
		},
		{what: "one read of the file", value: oneRead, unit: "ms"},
		extraReads("history ID, extra", small[3], small[2]),
		extraReads("import of 100,000 keys, extra", imports[1], imports[0]),
		extraReads("the same when it also trims the file", imports[2], imports[0]),
	}, nil
}

type historyStore struct{ *rig.Sandbox }

func (s historyStore) run(stdin []byte, args ...string) error {
	_, err := s.Run(string(stdin), args...)
	return err
}

func (s historyStore) timed(stdin []byte, args ...string) (float64, error) {
	began := time.Now()
	err := s.run(stdin, args...)
	return milliseconds(time.Since(began)), err
}

// keyTable returns a CSV file of n foreign keys.
func keyTable(name string, n int) []byte {
	table := []byte("id,plaintext\n")
	for i := range n {
		table = fmt.Appendf(table, "%s%d,%[1]s_live_%032[2]d\n", name, i)
	}
	return table
}
