package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// ErrNotJoined reports a store that is in no fleet.
var ErrNotJoined = errors.New("not in a fleet")

var errSettingsChanged = errors.New("this host has left or joined a fleet meanwhile")

// settings are what Init and Join save next to the store.
type settings struct {
	Version int `json:"version"`
	Config
	Fleet  string `json:"fleet"`
	Member string `json:"member"`
	// Joined is new at every join, which is how a running process notices one.
	Joined string `json:"joined"`
}

const settingsVersion = 1

func loadSettings(path string) (settings, error) {
	var s settings
	file := sidefile.Path(path, sidefile.Settings)
	text, err := readTrusted(file, path)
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

// readTrusted refuses settings that somebody who cannot edit the store could
// have written, since they decide where a revocation goes.
func readTrusted(file, store string) ([]byte, error) {
	f, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	owners := []uint32{0, uint32(os.Geteuid())}
	if info, err := os.Stat(store); err == nil {
		owners = append(owners, stat(info).Uid)
	}
	if !info.Mode().IsRegular() || info.Mode()&0o002 != 0 || !slices.Contains(owners, stat(info).Uid) {
		return nil, fmt.Errorf("%s must be a regular file of root or the store's owner, and not world-writable; check it first", file)
	}
	return io.ReadAll(f)
}

func stat(info fs.FileInfo) *syscall.Stat_t { return info.Sys().(*syscall.Stat_t) }

// lockSettings runs f under the file lock that keeps joining, leaving and
// Sync's writes apart, and saves the settings that f returns, if any. It is
// taken before the store's own file lock.
func lockSettings(ctx context.Context, path string, f func() (*settings, error)) error {
	return lockfile.Update(ctx, sidefile.Path(path, sidefile.Settings), func(*os.File) ([]byte, error) {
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
	file := sidefile.Path(path, sidefile.Member)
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
