//go:build integration

package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// sources says where to get each program that the tests run.
var sources = map[string]string{
	"nginx":              "Debian's nginx-light",
	"fcgiwrap":           "Debian's fcgiwrap",
	"git":                "Debian's git",
	"python3":            "Debian's python3",
	"testsaslauthd":      "Debian's sasl2-bin",
	"sasl-sample-server": "Debian's sasl2-bin and libsasl2-modules",
	"curl":               "Debian's curl",
	"node":               "conda-forge's nodejs, or any Node from 20.18 on",
	"npm":                "conda-forge's nodejs",
	"haproxy":            "Debian's haproxy",
	"apache2":            "Debian's apache2-bin and libapache2-mod-oauth2",
	"dovecot":            "Debian's dovecot-imapd",
	"docker-registry":    "Debian's docker-registry",
	"skopeo":             "Debian's skopeo",
	"grpcurl":            "conda-forge's grpcurl",
	"kube-apiserver":     "conda-forge's kubernetes-server",
	"caddy-debian":       "usr/bin/caddy from Debian's caddy package, under this name",
	"caddy":              "conda-forge's caddy",
	"traefik":            "conda-forge's traefik",
}

// command runs an outside program with the sandbox for its home, and with none of
// the environment that could send it elsewhere, such as an HTTP proxy.
func (s sandbox) command(name string, args ...string) *exec.Cmd {
	s.T.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/" + name)
	}
	if err != nil {
		// Not a skip, which "go test" would print as "ok".
		s.T.Fatalf("%s is not on PATH: install %s", name, sources[name])
	}
	cmd := exec.Command(path, args...)
	cmd.Dir = s.Dir
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.Dir, "LC_ALL=C"}
	return cmd
}

// start returns once the program listens at e.
func (s sandbox) start(cmd *exec.Cmd, e endpoint) endpoint {
	s.T.Helper()
	s.StartListening(filepath.Base(cmd.Path), cmd, e.network, e.address)
	return e
}

// succeeds runs cmd and returns its output.
func (s sandbox) succeeds(cmd *exec.Cmd) string {
	s.T.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		s.T.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

// fails runs cmd, which must fail and print want.
func (s sandbox) fails(cmd *exec.Cmd, want string) {
	s.T.Helper()
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
		s.T.Errorf("%s: got %v, %q; want a failure with %q", cmd, err, out, want)
	}
}

func testdata(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	must(t, err)
	return string(text)
}

// writeSite makes a directory of files to serve, and returns its path.
func (s sandbox) writeSite(files ...string) string {
	for _, file := range files {
		must(s.T, os.MkdirAll(filepath.Join(s.Dir, "site", filepath.Dir(file)), 0o700))
		s.WriteFile("site/"+file, file)
	}
	return filepath.Join(s.Dir, "site")
}
