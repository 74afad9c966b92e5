package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/check"
	"github.com/tokend/tokend/shadow/secret"
)

const proxmoxCaveat = check.ProxmoxCaveat

func checkVerb() *cli.Command {
	return &cli.Command{
		Name:  "check",
		Usage: "validate the store",
		Description: "Exits 1 for a bad file or a locked entry. Weak hashes, loose modes and a slow cold\n" +
			"start, which it estimates by timing a few hashes, are warnings and exit 0.",
		UsageText: "tokend check\ntokend check --file ./candidate.shadow --json",
		Flags:     []cli.Flag{jsonFlag()},
		Action:    checkStore,
	}
}

type checkReport check.Report

func checkStore(c *cli.Context) error {
	r := checkReport{File: c.String("file")}
	snapshot, readErr := readStore(c)
	if readErr != nil {
		r.Error = readErr.Error()
	} else {
		r = checkReport(check.Store(r.File, snapshot, time.Now()))
	}
	if err := printReport(c, r); err != nil || r.OK {
		return err
	}
	if h, ok := errors.AsType[hinted](readErr); ok {
		return hinted{errReported, h.hint}
	}
	return errReported
}

func (r checkReport) rows() (rows [][]string) {
	if r.Error != "" {
		return [][]string{{"bad file: " + r.Error}}
	}
	add := func(format string, values ...any) { rows = append(rows, []string{fmt.Sprintf(format, values...)}) }
	for _, f := range r.Locked {
		add("locked: %s: %s", secret.Quote(f.ID), f.Message)
	}
	for _, f := range r.Warnings {
		if f.ID != "" {
			f.Message = secret.Quote(f.ID) + ": " + f.Message
		}
		add("warning: %s", f.Message)
	}
	if r.Foreign > 0 {
		add("note: %s, whose fast hash is safe for random keys and not for passwords",
			count(r.Foreign, "foreign token"))
	}
	if r.ColdStart >= 0.1 {
		add("note: with a cold cache, hashing every secret once takes about %.1f s here", r.ColdStart)
	}
	add("%s: %s, %d locked, %s", r.File, count(r.Tokens, "token"), len(r.Locked), count(len(r.Warnings), "warning"))
	return rows
}
