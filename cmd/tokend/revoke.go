package main

import (
	"slices"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/shadow"
)

const allOrNothing = "Changes all of the tokens or, if one is refused, none."

func disableVerb() *cli.Command {
	return &cli.Command{
		Name:        "disable",
		Usage:       "switch tokens off, and keep them",
		ArgsUsage:   "ID...",
		Description: allOrNothing,
		UsageText:   "tokend disable ci mirror",
		Action:      func(c *cli.Context) error { return setDisabled(c, true) },
	}
}

func enableVerb() *cli.Command {
	return &cli.Command{
		Name:        "enable",
		Usage:       "switch disabled tokens on again",
		ArgsUsage:   "ID...",
		Description: allOrNothing,
		UsageText:   "tokend enable ci",
		Action:      func(c *cli.Context) error { return setDisabled(c, false) },
	}
}

func setDisabled(c *cli.Context, disabled bool) error {
	return editEach(c, func(d *shadow.Draft, id string) error {
		t, err := getToken(d, id)
		if err != nil {
			return err
		}
		t.Disabled = disabled
		_, err = d.Put(t)
		return err
	})
}

func deleteVerb() *cli.Command {
	return &cli.Command{
		Name:        "delete",
		Aliases:     []string{"revoke"},
		Usage:       "remove tokens",
		ArgsUsage:   "ID...",
		Description: allOrNothing + " Once it returns, no new\nrequest with these tokens is accepted. It removes locked entries too.",
		UsageText:   "tokend delete ci\ntokend delete --missing-ok old-ci old-mirror",
		Flags:       []cli.Flag{switchFlag("missing-ok", "pass over ids that are not in the store")},
		Action: func(c *cli.Context) error {
			return editEach(c, func(d *shadow.Draft, id string) error {
				if c.Bool("missing-ok") && !d.Has(id) {
					return nil
				}
				return d.Delete(id)
			})
		},
	}
}

// editEach changes every id among the arguments, once each, in one edit.
func editEach(c *cli.Context, change func(d *shadow.Draft, id string) error) error {
	ids := slices.Compact(slices.Sorted(slices.Values(c.Args().Slice())))
	return afterEdit(c, shadow.Edit(c.Context, c.String("file"), func(d *shadow.Draft) error {
		for _, id := range ids {
			if err := change(d, id); err != nil {
				return err
			}
		}
		return nil
	}))
}
