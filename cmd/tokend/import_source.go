package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"

	"github.com/tokend/tokend/cmd/tokend/internal/importfile"
)

const (
	formatNames = "proxmox, htpasswd, pgbouncer, kafka or csv"
	stdinPath   = "-"
)

// sourceOf reads the file that import was given.
func sourceOf(c *cli.Context) (*importfile.Source, error) {
	var parse func([]byte) (*importfile.Source, error)
	switch c.String("from") {
	case "proxmox":
		return proxmoxSource(c)
	case "htpasswd":
		parse = importfile.Htpasswd
	case "pgbouncer":
		parse = importfile.PgBouncer
	case "kafka":
		parse = importfile.Kafka
	case "csv":
		parse = importfile.CSV
	default:
		return nil, misused(c.Command, errors.New("import needs --from "+formatNames))
	}
	if c.IsSet("user-cfg") {
		return nil, misused(c.Command, errors.New("--user-cfg goes only with --from proxmox"))
	}
	data, err := readInput(c.Args().First())
	if err != nil {
		return nil, err
	}
	source, err := parse(data)
	return source, malformed(c.Args().First(), err)
}

func proxmoxSource(c *cli.Context) (*importfile.Source, error) {
	path, cfgPath := c.Args().First(), c.String("user-cfg")
	useDefaultCfg := cfgPath == ""
	switch {
	case path == stdinPath && cfgPath == stdinPath:
		return nil, misused(c.Command, errors.New("FILE and --user-cfg cannot both be stdin"))
	case path == stdinPath && useDefaultCfg:
		return nil, missingUserCfg(path)
	case useDefaultCfg:
		cfgPath = filepath.Join(filepath.Dir(path), "user.cfg")
	}
	data, err := readInput(path)
	if err != nil {
		return nil, err
	}
	cfgData, err := readInput(cfgPath)
	if useDefaultCfg && errors.Is(err, fs.ErrNotExist) {
		return nil, missingUserCfg(path)
	} else if err != nil {
		return nil, err
	}
	cfg, err := importfile.ParseUserCfg(cfgData)
	if err != nil {
		return nil, malformed(cfgPath, err)
	}
	if cfg.Empty() {
		// As when the command that was to fetch it has failed.
		problem := inputName(cfgPath) + " lists no user and no token, so every token counts as disabled"
		if c.Bool("overwrite") {
			return nil, hinted{refusal{errors.New(problem)}, "with --overwrite that would disable the imported tokens in the store; fetch user.cfg again"}
		}
		warn(problem)
	}
	source, err := importfile.Proxmox(data, cfg)
	return source, malformed(path, err)
}

func missingUserCfg(path string) error {
	return hinted{
		refusal{fmt.Errorf("there is no user.cfg beside %s, and without it disabled and expired tokens would work again", inputName(path))},
		"name Proxmox Backup Server's user.cfg with --user-cfg",
	}
}

// readInput takes any kind of file, so that plaintext can come through a pipe
// and never touch the disk.
func readInput(path string) (data []byte, err error) {
	f := os.Stdin
	if path != stdinPath {
		if f, err = os.Open(path); err != nil {
			return nil, err
		}
		defer f.Close()
	}
	if data, err = importfile.ReadAll(f); errors.Is(err, importfile.ErrTooLarge) {
		return nil, malformed(path, err)
	}
	return data, err
}

// malformed names the file that a reader has refused, and passes nil on.
func malformed(path string, err error) error {
	if err == nil {
		return nil
	}
	return refusal{fmt.Errorf("%s: %w", inputName(path), err)}
}

func inputName(path string) string {
	if path == stdinPath {
		return "stdin"
	}
	return path
}
