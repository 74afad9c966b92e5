package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
)

func showVerb() *cli.Command {
	return &cli.Command{
		Name:        "show",
		Usage:       "describe one token",
		ArgsUsage:   "ID",
		Description: "Gives the last use of each earlier secret too, which tells when a rotation is\nsafe to finish. It never shows a hash.",
		UsageText:   "tokend show ci",
		Flags:       []cli.Flag{stateDirFlag(), jsonFlag()},
		Action:      show,
	}
}

func show(c *cli.Context) error {
	snapshot, err := readStore(c)
	if err != nil {
		return err
	}
	e := snapshot.ByID(c.Args().First())
	if e == nil {
		return explainStore(fmt.Errorf("%w: %s", shadow.ErrNoSuchID, shadow.Quote(c.Args().First())))
	}
	if snapshot.Proxmox() {
		warn(proxmoxCaveat)
	}
	history, _ := readHistory(c) // the report says "unknown"
	return printReport(c, describeToken(e, history, time.Now()))
}

func stateDirFlag() cli.Flag {
	return &cli.StringFlag{
		Name: "state-dir", Usage: "the `DIR` in which the daemon keeps last use",
		Value: defaultStateDir, EnvVars: []string{"TOKEND_STATE_DIR"}, TakesFile: true,
	}
}

// readHistory returns a history that knows nothing beside any error.
func readHistory(c *cli.Context) (*api.LastUse, error) {
	if c.String("state-dir") == "" {
		return new(api.LastUse), errors.New("no state folder is named")
	}
	history, err := api.ReadLastUse(c.String("state-dir"))
	if err == nil && !samePlace(history.File, c.String("file")) {
		err = fmt.Errorf("the state in %s is about %s", c.String("state-dir"), history.File)
	}
	if err != nil {
		return new(api.LastUse), err
	}
	return history, nil
}

// A tokenReport has null for a time that is not set or not known.
type tokenReport struct {
	ID           string           `json:"id"`
	State        string           `json:"state"`
	Fault        string           `json:"fault"`
	Disabled     bool             `json:"disabled"`
	Scopes       []string         `json:"scopes"`
	Scheme       string           `json:"scheme"`
	Key          string           `json:"key"`
	Comment      string           `json:"comment"`
	Created      *time.Time       `json:"created"`
	Expires      *time.Time       `json:"expires"`
	LastUsed     *time.Time       `json:"last_used"`
	TrackedSince *time.Time       `json:"tracked_since"`
	TrackedUntil *time.Time       `json:"tracked_until"`
	Previous     []previousReport `json:"previous"`
	Meta         jsontext.Value   `json:"meta"`
}

// A previousReport describes an earlier secret that is still valid.
type previousReport struct {
	Scheme   string     `json:"scheme"`
	Key      string     `json:"key"`
	Until    *time.Time `json:"until"`
	LastUsed *time.Time `json:"last_used"`
}

const activeState = "active"

func describeToken(e *shadow.Entry, history *api.LastUse, now time.Time) tokenReport {
	t, use := e.Token(), history.Tokens[e.ID()]
	r := tokenReport{
		ID: t.ID, State: activeState, Disabled: t.Disabled, Scopes: t.Scopes,
		Scheme: t.Current.Hash.Scheme(), Key: t.Current.Key, Comment: t.Comment,
		Created: optional(t.Created), Expires: optional(t.Expires), Meta: t.Meta,
		LastUsed: optional(use.Last), TrackedSince: optional(use.Since),
	}
	if r.TrackedSince != nil {
		r.TrackedUntil = optional(history.Saved)
	}
	switch fault := e.Fault(now); {
	case fault != nil:
		r.State, r.Fault, r.Meta = "locked", fault.Error(), nil
	case e.Disabled():
		r.State = "disabled"
	case e.Expired(now):
		r.State = "expired"
	}
	for _, c := range t.Previous {
		if c.Live(now) {
			r.Previous = append(r.Previous, previousReport{c.Hash.Scheme(), c.Key, optional(c.Until), optional(use.Secret(c.Key))})
		}
	}
	return r
}

func (r tokenReport) rows() [][]string {
	rows := [][]string{{"id", r.ID}, {"state", r.State}}
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{name, value})
		}
	}
	add("fault", r.Fault)
	add("scopes", cmp.Or(strings.Join(r.Scopes, " "), "-"))
	add("scheme", r.Scheme)
	add("key", r.Key)
	add("comment", r.Comment)
	add("created", timeOr(r.Created, ""))
	add("expires", timeOr(r.Expires, "never"))
	add("last used", r.lastUse(r.LastUsed))
	if r.TrackedSince != nil {
		add("tracked", "from "+timeOr(r.TrackedSince, "")+" to "+timeOr(r.TrackedUntil, "unknown"))
	}
	for _, p := range r.Previous {
		add("previous", fmt.Sprintf("%s, valid until %s, last used: %s",
			strings.TrimSpace(p.Scheme+" "+p.Key), timeOr(p.Until, "unknown"), r.lastUse(p.LastUsed)))
	}
	add("meta", string(r.Meta))
	return rows
}

// lastUse never says "never": a token may have been used before tracking began.
func (r tokenReport) lastUse(last *time.Time) string {
	if r.TrackedSince == nil {
		return timeOr(last, "unknown")
	}
	return timeOr(last, "not seen")
}

func optional(t time.Time) *time.Time {
	if t.IsZero() {
		return nil
	}
	return &t
}

func timeOr(t *time.Time, absent string) string {
	if t == nil {
		return absent
	}
	return formatTime(*t)
}
