package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/tokend/tokend/lockfile"
)

// The files beside the store. None holds a secret.
const (
	settingsSuffix = ".fleet"     // exists while the host is in a fleet
	memberSuffix   = ".member"    // a random id, which outlives leaving so that the host can have its name back
	syncLockSuffix = ".sync.lock" // held by Sync for as long as it runs
)

// ErrNotJoined reports a store that is in no fleet.
var ErrNotJoined = errors.New("not in a fleet")

var errSettingsChanged = errors.New("this host has left or joined a fleet meanwhile")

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

var hostName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,252}$`)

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
	case !hostName.MatchString(c.Host):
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
	group := func(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Gid) }
	groups, _ := os.Getgroups() // without them the check is only stricter
	daemonsGroup := group(key) == group(store) && !slices.Contains(append(groups, os.Getegid()), group(store))
	if key.Mode()&0o004 != 0 || key.Mode()&0o040 != 0 && daemonsGroup {
		return fmt.Errorf("the daemon could read etcd's key %s: chmod 600 it", c.Key)
	}
	return nil
}

// settings are what Init and Join save beside the store.
type settings struct {
	Version int `json:"version"`
	Config
	Fleet  string `json:"fleet"`
	Member string `json:"member"`
	// Joined is new at every join, which is how a running process notices one.
	Joined string `json:"joined"`
}

const settingsVersion = 1

// beside returns the path of a file that lies next to the store, by whatever
// symlink the store was named.
func beside(path, suffix string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return path + suffix
}

func loadSettings(path string) (settings, error) {
	var s settings
	file := beside(path, settingsSuffix)
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return s, fmt.Errorf("%s is %w", path, ErrNotJoined)
	}
	if err != nil {
		return s, err
	}
	if err = json.Unmarshal(text, &s); err == nil {
		err = s.Check()
	}
	if err == nil && (s.Version != settingsVersion || s.Fleet == "" || s.Member == "") {
		err = errors.New("this release of tokend did not write it")
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w; join the fleet again", file, err)
	}
	return s, nil
}

// lockSettings runs f under the file lock that keeps joining, leaving and
// Sync's writes apart, and saves the settings that f returns, if any. It is
// taken before the store's own file lock.
func lockSettings(ctx context.Context, path string, f func() (*settings, error)) error {
	return lockfile.Update(ctx, beside(path, settingsSuffix), func(*os.File) ([]byte, error) {
		s, err := f()
		if err != nil || s == nil {
			return nil, err
		}
		text, err := json.MarshalIndent(s, "", "  ")
		return append(text, '\n'), err
	})
}

// checkCurrent fails if the host has left or joined since s was loaded.
func (s settings) checkCurrent(path string) error {
	now, err := loadSettings(path)
	if errors.Is(err, ErrNotJoined) || err == nil && now.Joined != s.Joined {
		return errSettingsChanged
	}
	return err
}

// whileCurrent runs f only if s is current, and keeps it so until f returns.
func (s settings) whileCurrent(ctx context.Context, path string, f func() error) error {
	return lockSettings(ctx, path, func() (*settings, error) {
		if err := s.checkCurrent(path); err != nil {
			return nil, err
		}
		return nil, f()
	})
}

// memberID returns the store's random id, and saves a new one if it has none.
func memberID(ctx context.Context, path string) (id string, err error) {
	file := beside(path, memberSuffix)
	err = lockfile.Update(ctx, file, func(*os.File) ([]byte, error) {
		text, _ := os.ReadFile(file) // Update has opened it already, if it exists
		if id = strings.TrimSpace(string(text)); id != "" {
			return nil, nil
		}
		id = randomID()
		return []byte(id + "\n"), nil
	})
	return id, err
}
