package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

const proxmoxCaveat = "this is Proxmox Backup Server's file, which does not say who is disabled or expired; `tokend import` brings that over too"

func checkVerb() *cli.Command {
	return &cli.Command{
		Name:        "check",
		Usage:       "validate the store",
		Description: "Exits 1 for a bad file or a locked entry. Weak hashes, loose modes and a slow cold\nstart, which it estimates by timing a few hashes, are warnings and exit 0.",
		UsageText:   "tokend check\ntokend check --file ./candidate.shadow --json",
		Flags:       []cli.Flag{jsonFlag()},
		Action:      check,
	}
}

type checkReport struct {
	File      string    `json:"file"`
	OK        bool      `json:"ok"`
	Error     string    `json:"error"`
	Tokens    int       `json:"tokens"`
	Foreign   int       `json:"foreign"`
	ColdStart float64   `json:"cold_start_seconds"`
	Locked    []finding `json:"locked"`
	Warnings  []finding `json:"warnings"`
}

// A finding with no id is about the file.
type finding struct {
	ID      string `json:"id"`
	Message string `json:"message"`
}

func check(c *cli.Context) error {
	r := checkReport{File: c.String("file")}
	snapshot, readErr := readStore(c)
	if readErr != nil {
		r.Error = readErr.Error()
	} else {
		r.checkModes()
		r.checkEntries(snapshot, time.Now())
		r.OK = len(r.Locked) == 0
	}
	if err := printReport(c, r); err != nil || r.OK {
		return err
	}
	if h, ok := errors.AsType[hinted](readErr); ok {
		return hinted{errReported, h.hint}
	}
	return errReported
}

func (r *checkReport) checkEntries(snapshot *shadow.Snapshot, now time.Time) {
	r.Tokens = snapshot.Len()
	if snapshot.Proxmox() {
		r.Warnings = append(r.Warnings, finding{Message: proxmoxCaveat})
	}
	var cold coldStart
	for e := range snapshot.All() {
		if shadow.ContainsToken(e.ID()) || shadow.ContainsToken(e.JSON()) {
			r.warnOf(e, "it holds a token in the clear; revoke that token, and take it out with `tokend edit`")
		}
		if fault := e.Fault(now); fault != nil {
			r.Locked = append(r.Locked, finding{withoutToken(e.ID()), fault.Error()})
			continue
		}
		if shadow.IsPlaceholder(e.ID()) {
			r.warnOf(e, placeholderCaveat)
		}
		cold.add(e, now)
		// A generated token cannot be guessed, whatever its hash, and an earlier secret is on its way out.
		switch c, found := e.Credential("", now); {
		case found && c.Hash.Foreign():
			r.Foreign++
		case found && c.Until.IsZero() && c.Hash.Weak():
			cure := "to move to a generated token: " + commandFor("rotate --grace 7d", e.ID())
			if snapshot.Proxmox() {
				cure = "replace the token in Proxmox or, after `tokend import`, with `tokend rotate --grace 7d`"
			}
			r.warnOf(e, fmt.Sprintf("its %s hash is weak; %s", c.Hash.Scheme(), cure))
		}
	}
	estimate := cold.estimate()
	r.ColdStart = estimate.Round(time.Millisecond).Seconds()
	if estimate > slowColdStart {
		r.Warnings = append(r.Warnings, finding{Message: cold.advice(estimate)})
	}
}

func (r *checkReport) warnOf(e *shadow.Entry, message string) {
	r.Warnings = append(r.Warnings, finding{withoutToken(e.ID()), withoutToken(message)})
}

// withoutToken leaves whole an id that only starts like a token, since programs act on it.
func withoutToken(text string) string {
	if shadow.ContainsToken(text) {
		return shadow.Redact(text)
	}
	return text
}

func (r *checkReport) checkModes() {
	target, err := filepath.EvalSymlinks(r.File)
	if err != nil {
		return // gone since it was read
	}
	for _, rule := range []struct {
		path    string
		bits    fs.FileMode
		message string
	}{
		{target, 0o004, "every user can read the hashes (mode %04o); chmod o-r the file"},
		{target, 0o020, "the file's group can add tokens (mode %04o); chmod g-w the file"},
		{filepath.Dir(target), 0o002, "every user can write to the file's directory (mode %04o); move the store, or chmod o-w the directory"},
		{filepath.Dir(target), 0o020, "the directory's group can replace the file (mode %04o); chmod g-w the directory"},
	} {
		if info, err := os.Stat(rule.path); err == nil && info.Mode()&rule.bits != 0 {
			r.Warnings = append(r.Warnings, finding{Message: fmt.Sprintf(rule.message, info.Mode().Perm())})
		}
	}
}

func (r checkReport) rows() (rows [][]string) {
	if r.Error != "" {
		return [][]string{{"bad file: " + r.Error}}
	}
	for _, f := range r.Locked {
		rows = append(rows, []string{"locked: " + shadow.Quote(f.ID) + ": " + f.Message})
	}
	for _, f := range r.Warnings {
		if f.ID != "" {
			f.Message = shadow.Quote(f.ID) + ": " + f.Message
		}
		rows = append(rows, []string{"warning: " + f.Message})
	}
	if r.Foreign > 0 {
		rows = append(rows, []string{"note: " + count(r.Foreign, "foreign token") + ", whose fast hash is safe for random keys and not for passwords"})
	}
	if r.ColdStart >= 0.1 {
		rows = append(rows, []string{fmt.Sprintf("note: with a cold cache, hashing every secret once takes about %.1f s here", r.ColdStart)})
	}
	return append(rows, []string{fmt.Sprintf("%s: %s, %d locked, %s", r.File, count(r.Tokens, "token"), len(r.Locked), count(len(r.Warnings), "warning"))})
}
