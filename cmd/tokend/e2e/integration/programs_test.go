//go:build integration

package integration

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
)

// The addresses in docs/examples.
const (
	docSocket  = "/run/tokend/tokend.sock"
	docListen  = "127.0.0.1:9470"
	docFront   = "127.0.0.1:8080"
	docService = "127.0.0.1:3000"
)

var sources = map[string]string{
	"nginx":              "Debian's nginx-light",
	"fcgiwrap":           "Debian's fcgiwrap",
	"git":                "Debian's git",
	"python3":            "Debian's python3",
	"testsaslauthd":      "Debian's sasl2-bin",
	"sasl-sample-server": "Debian's sasl2-bin and libsasl2-modules",
	"caddy":              "conda-forge's caddy",
	"traefik":            "conda-forge's traefik",
}

// command runs an outside program with the sandbox for its home, and with none of
// the environment that could send it elsewhere, such as an HTTP proxy.
func (s sandbox) command(name string, args ...string) *exec.Cmd {
	s.t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/" + name)
	}
	if err != nil {
		// Not a skip, which "go test" would print as "ok".
		s.t.Fatalf("%s is not on PATH: install %s", name, sources[name])
	}
	cmd := exec.Command(path, args...)
	cmd.Dir = s.Dir
	cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.Dir, "LC_ALL=C"}
	return cmd
}

// start returns once the program listens at e.
func (s sandbox) start(cmd *exec.Cmd, e endpoint) endpoint {
	s.t.Helper()
	p, err := rig.Start(cmd, filepath.Join(s.Dir, filepath.Base(cmd.Path)+".log"))
	must(s.t, err)
	stopAtEnd(s.t, p)
	must(s.t, p.WaitListening(e.network, e.address))
	return e
}

// nginx includes an example in its http block, as a stock nginx.conf does.
func (s sandbox) nginx(name string, pairs ...string) endpoint {
	s.t.Helper()
	address := freePort(s.t)
	included := s.write("included.conf", example(s.t, name, append(pairs, docSocket, s.Socket, docFront, address)...))
	config := s.write("nginx.conf", fmt.Sprintf(`
		daemon off; master_process off; pid nginx.pid; error_log stderr;
		events {}
		http {
			access_log off;
			client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
			uwsgi_temp_path uwsgi; scgi_temp_path scgi;
			include %s;
		}`, included))
	return s.start(s.command("nginx", "-p", s.Dir, "-c", config), endpoint{"tcp", address})
}

// A proxyStarter starts a proxy in front of service. It asks the sandbox's daemon, which also
// listens on TCP at listen.
type proxyStarter func(s sandbox, listen, service string) endpoint

func nginx(s sandbox, _, service string) endpoint { return s.nginx("nginx.conf", docService, service) }

func caddy(s sandbox, _, service string) endpoint {
	address := freePort(s.t)
	_, port, err := net.SplitHostPort(address)
	must(s.t, err)
	const offline = "{\n\tadmin off\n\tauto_https off\n\tpersist_config off\n}\n\n"
	config := s.write("Caddyfile", offline+example(s.t, "Caddyfile", docSocket, s.Socket, docService, service, ":8080", ":"+port))
	return s.start(s.command("caddy", "run", "--config", config), endpoint{"tcp", address})
}

func traefik(s sandbox, listen, service string) endpoint {
	address := freePort(s.t)
	dynamic := s.write("dynamic.yaml", example(s.t, "traefik.yaml", docListen, listen, docService, service))
	static := s.write("static.yaml", fmt.Sprintf(`
global: {checkNewVersion: false, sendAnonymousUsage: false}
log: {level: WARN}
entryPoints: {web: {address: %q}}
providers: {file: {filename: %q}}
`, address, dynamic))
	e := s.start(s.command("traefik", "--configFile", static), endpoint{"tcp", address})
	eventually(s.t, "Traefik has its routers", func() bool { return e.get(s.t, "/").status != 404 })
	return e
}

func throughEachProxy(t *testing.T, test func(*testing.T, *stack)) {
	for name, start := range map[string]proxyStarter{"nginx": nginx, "caddy": caddy, "traefik": traefik} {
		t.Run(name, func(t *testing.T) { test(t, newStack(t, start)) })
	}
}
