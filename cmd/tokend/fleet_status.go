package main

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow/manage"
)

func fleetStatusVerb() *cli.Command {
	return withWait(&cli.Command{
		Name:        "fleet status",
		Usage:       "show each host, and whether it is current",
		Description: "With --wait, it first waits as an edit does, and exits 4 if a host does not confirm.",
		UsageText:   "tokend fleet status\ntokend fleet status --wait",
		Flags:       []cli.Flag{jsonFlag()},
		Action:      fleetStatus,
	})
}

func fleetStatus(c *cli.Context) error {
	backend, err := openBackend(c)
	if err != nil {
		return err
	}
	defer backend.Close()
	var outcome error
	if c.IsSet("wait") {
		outcome = backend.Wait(c.Context)
		if _, unconfirmed := errors.AsType[*manage.UnconfirmedError](outcome); outcome != nil && !unconfirmed {
			return explainFleet(outcome)
		}
	}
	status, err := backend.Status(c.Context)
	if err != nil {
		return explainFleet(err)
	}
	r := fleetReport{Fleet: status.Fleet, Sequence: status.Sequence, LeaseSeconds: status.Lease.Seconds(), Warnings: status.Warnings}
	for _, h := range status.Hosts {
		r.Hosts = append(r.Hosts, hostReport{h.Name, h.Sequence, h.Sequence >= status.Sequence})
	}
	for _, warning := range status.Warnings {
		warn(warning)
	}
	if err := printReport(c, r); err != nil {
		return err
	}
	return outcome
}

type fleetReport struct {
	Fleet        string       `json:"fleet"`
	Sequence     uint64       `json:"sequence"`
	LeaseSeconds float64      `json:"lease_seconds"`
	Hosts        []hostReport `json:"hosts"`
	Warnings     []string     `json:"warnings"`
}

type hostReport struct {
	Name     string `json:"name"`
	Sequence uint64 `json:"sequence"`
	Current  bool   `json:"current"`
}

func (r fleetReport) rows() [][]string {
	lease := "no lease"
	if r.LeaseSeconds > 0 {
		lease = "lease " + time.Duration(r.LeaseSeconds*float64(time.Second)).String()
	}
	rows := [][]string{{fmt.Sprintf("fleet %s, sequence number %d, %s", r.Fleet, r.Sequence, lease)}, {"HOST", "SEQUENCE", "STATE"}}
	for _, h := range r.Hosts {
		state := "behind"
		if h.Current {
			state = "current"
		}
		rows = append(rows, []string{h.Name, strconv.FormatUint(h.Sequence, 10), state})
	}
	return rows
}
