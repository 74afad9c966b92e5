package main

import (
	"os"

	"github.com/urfave/cli/v2"
)

// flagChoices are the values of the flags that have only a few.
var flagChoices = map[string][]string{
	"scheme":     {"argon2id", "sha256", "foreign"},
	"log-format": {"text", "json"},
	"from":       {"proxmox", "htpasswd", "pgbouncer", "kafka", "csv"},
}

func completionVerb() *cli.Command {
	return &cli.Command{
		Name:        "completion",
		Usage:       "print a shell's completion script",
		ArgsUsage:   "bash|zsh|fish",
		Description: "The script is a list of words. It never runs tokend, so it does not complete ids.",
		UsageText:   "tokend completion bash > tokend.bash",
		Action: func(c *cli.Context) error {
			script, err := commandLine().Completion(c.Args().First())
			if err == nil {
				_, err = os.Stdout.WriteString(script)
			}
			return err
		},
	}
}
