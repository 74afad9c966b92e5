package fleet

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A Config says how a host reaches its fleet.
type Config struct {
	Endpoints []string `json:"endpoints"` // etcd's client URLs: all http, or all https
	Prefix    string   `json:"prefix"`    // of the fleet's keys, such as "/tokend"
	Host      string   `json:"host"`      // this host's name in the fleet

	// Paths of PEM files. Without CACert, the system's authorities are trusted.
	CACert string `json:"cacert,omitempty"`
	Cert   string `json:"cert,omitempty"`
	Key    string `json:"key,omitempty"`
}

var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// Check reports what is wrong with c, without using the network or any file.
func (c Config) Check() error {
	if len(c.Endpoints) == 0 {
		return errors.New("etcd's URL is missing")
	}
	for _, endpoint := range c.Endpoints {
		// The URL is not quoted, since it may hold a password.
		u, err := url.Parse(endpoint)
		if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Port() == "" || endpoint != u.Scheme+"://"+u.Host {
			return errors.New("an etcd URL must be https://HOST:PORT or http://HOST:PORT, and nothing more")
		}
		if (u.Scheme == "https") != c.usesTLS() {
			return errors.New("etcd's URLs must be all https or all http")
		}
	}
	switch {
	case !c.usesTLS() && c.CACert+c.Cert+c.Key != "":
		return errors.New("certificates need an https URL")
	case (c.Cert == "") != (c.Key == ""):
		return errors.New("a client certificate and its key go together")
	case c.Prefix == "" || strings.HasSuffix(c.Prefix, "/"):
		return errors.New("the prefix must not be empty or end in a slash")
	case len(c.Host) > 253 || !hostName.MatchString(c.Host):
		return errors.New("a host's name is up to 253 letters, digits, dots, hyphens and underscores, and starts with a letter or digit")
	}
	return nil
}

func (c Config) usesTLS() bool { return strings.HasPrefix(c.Endpoints[0], "https:") }

// absolute returns c with paths that mean the same in any working directory.
func (c Config) absolute() (_ Config, err error) {
	for _, path := range []*string{&c.CACert, &c.Cert, &c.Key} {
		if *path != "" {
			if *path, err = filepath.Abs(*path); err != nil {
				return c, err
			}
		}
	}
	return c, nil
}

// checkKeyAccess refuses a private key that the daemon could read, since with
// it a compromised daemon could write to etcd. The daemon has the store's group.
func (c Config) checkKeyAccess(path string) error {
	if c.Key == "" {
		return nil
	}
	key, err := os.Stat(c.Key)
	if err != nil {
		return fmt.Errorf("cannot read the key for etcd: %v", err)
	}
	store, err := os.Stat(path)
	if err != nil {
		if store, err = os.Stat(filepath.Dir(path)); err != nil {
			return err
		}
	}
	group := func(info fs.FileInfo) int { return int(stat(info).Gid) }
	groups, _ := os.Getgroups() // without them the check is only stricter
	daemonsGroup := group(key) == group(store) && !slices.Contains(append(groups, os.Getegid()), group(store))
	if key.Mode()&0o004 != 0 || key.Mode()&0o040 != 0 && daemonsGroup {
		return fmt.Errorf("the daemon could read etcd's key %s: chmod 600 it", c.Key)
	}
	return nil
}
