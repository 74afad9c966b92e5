package fleet

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

func TestConfigCheck(t *testing.T) {
	for want, change := range map[string]func(*Config){
		"":                      func(c *Config) { c.Endpoints = append(c.Endpoints, "https://[::1]:2379") },
		"URL is missing":        func(c *Config) { c.Endpoints = nil },
		"must be https://":      func(c *Config) { c.Endpoints[0] = "etcd:2379" },
		"HOST:PORT":             func(c *Config) { c.Endpoints[0] = "https://etcd" },
		"and nothing more":      func(c *Config) { c.Endpoints[0] = "https://root:hunter2@etcd:2379" },
		"all https or all http": func(c *Config) { c.Endpoints = append(c.Endpoints, "http://etcd:2379") },
		"need an https URL":     func(c *Config) { c.Endpoints[0], c.CACert = "http://etcd:2379", "ca.pem" },
		"go together":           func(c *Config) { c.Cert = "host.pem" },
		"a password file":       func(c *Config) { c.User = "web1" },
		"prefix":                func(c *Config) { c.Prefix = "" },
		"host's name":           func(c *Config) { c.Host = "web1/../web2" },
	} {
		c := Config{Endpoints: []string{"https://etcd:2379"}, Prefix: "/tokend", Host: "web1.example.com"}
		change(&c)
		err := c.Check()
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2")) {
			t.Errorf("%+v: got %v, want %q", c, err, want)
		}
	}
}

func TestSettingsOfVersion1Load(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata")); err != nil {
		t.Fatal(err)
	}
	store := filepath.Join(dir, "version1")
	for mode, trusted := range map[os.FileMode]bool{0o640: true, 0o666: false} {
		if err := os.Chmod(store+sidefile.Settings, mode); err != nil {
			t.Fatal(err)
		}
		s, err := loadSettings(store)
		if (err == nil) != trusted || errors.Is(err, ErrNotJoined) || trusted && (s.Host != "web1" || s.Key != "/etc/tokend/etcd/web1.key") {
			t.Errorf("mode %o: got %+v, %v", mode, s, err)
		}
	}
}

func TestLibrariesLinkNeitherEtcdNorSQLite(t *testing.T) {
	for _, dir := range []string{"../../api", "..", "../manage", "../../verifycache", "../../api/client"} {
		imports, err := exec.Command("go", "list", "-deps", dir).Output()
		for _, module := range []string{"go.etcd.io", "modernc.org/sqlite"} {
			if linked := strings.Contains(string(imports), module); err != nil || linked != (dir == "../../api") {
				t.Errorf("%s: links %s %v, %v", dir, module, linked, err)
			}
		}
	}
}

func TestTheDaemonMustNotReadTheKey(t *testing.T) {
	dir := t.TempDir()
	c, store := Config{Key: filepath.Join(dir, "key")}, filepath.Join(dir, "token.shadow")
	check := func(mode os.FileMode, allowed bool) {
		t.Helper()
		if err := errors.Join(os.WriteFile(c.Key, nil, 0o600), os.Chmod(c.Key, mode)); err != nil {
			t.Fatal(err)
		}
		if err := checkHidden("key", c.Key, store); (err == nil) != allowed {
			t.Errorf("mode %o: %v", mode, err)
		}
	}
	check(0o600, true)
	check(0o640, true) // the group is the caller's own
	check(0o644, false)
	const daemonsGroup = 54321
	if errors.Join(os.Chown(dir, -1, daemonsGroup), os.Chown(c.Key, -1, daemonsGroup)) == nil { // only root may
		check(0o640, false)
		check(0o600, true)
	}
}

func TestVersionsWithStaleReads(t *testing.T) {
	for version, want := range map[string]bool{
		"3.4.16": false, "3.4.44": false, "3.5.27": false, "3.5.28": true, "3.6.8": false, "3.6.9": true, "3.6.10": true,
		"3.7.0": true, "3.8.0-alpha.0": true, "4.0.0": true, "": false,
	} {
		if got := readsAreLinearizable(version); got != want {
			t.Errorf("%q: got %v", version, got)
		}
	}
}
