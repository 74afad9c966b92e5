//go:build integration

package integration

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// The addresses and paths in docs/examples.
const (
	docSocket    = "/run/tokend/tokend.sock"
	docListen    = "127.0.0.1:9470"
	docProxy     = "127.0.0.1:8080"
	docService   = "127.0.0.1:3000"
	docAccessLog = "/var/log/nginx/access.log"
	docIncludes  = "/etc/nginx/tokend.d"
)

// A config is a file in docs/examples and the proxy that runs it.
type config struct{ program, file string }

var (
	shortConfigs = []config{
		{"nginx", "nginx.conf"}, {"caddy", "Caddyfile"}, {"caddy-debian", "Caddyfile"},
		{"traefik", "traefik.yaml"}, {"haproxy", "haproxy.cfg"},
	}
	pathConfigs = []config{
		{"nginx", "nginx-paths.conf"}, {"caddy", "Caddyfile-paths"}, {"caddy-debian", "Caddyfile-paths"},
		{"traefik", "traefik-paths.yaml"},
	}
	allConfigs = slices.Concat(shortConfigs, pathConfigs)

	nginxAndCaddy = []string{"nginx", "caddy", "caddy-debian"}

	// HAProxy's example has no settings but SCOPE.
	configsWithSettings = only(allConfigs, "nginx", "caddy", "caddy-debian", "traefik")
)

func (c config) hasPathRules() bool { return slices.Contains(pathConfigs, c) }

// only returns the configs of the given programs.
func only(configs []config, programs ...string) []config {
	other := func(c config) bool { return !slices.Contains(programs, c.program) }
	return slices.DeleteFunc(slices.Clone(configs), other)
}

// each runs a subtest for each config.
func each(t *testing.T, configs []config, test func(*testing.T, config)) {
	for _, c := range configs {
		t.Run(c.program+","+c.file, func(t *testing.T) { test(t, c) })
	}
}

// through runs a subtest for each config, as it is shipped.
func through(t *testing.T, configs []config, test func(*testing.T, *stack)) {
	each(t, configs, func(t *testing.T, c config) { test(t, newStack(t, c)) })
}

// startNginx includes an example in its http block, as a stock nginx.conf does.
func (s sandbox) startNginx(file string, edits ...string) endpoint {
	s.T.Helper()
	address, accessLog := freePort(s.T), filepath.Join(s.Dir, "access.log")
	edits = append(edits, docSocket, s.Socket, docProxy, address, docAccessLog, accessLog)
	included := s.WriteFile("included.conf", example(s.T, file, edits...))
	main := s.WriteFile("nginx.conf", fmt.Sprintf(`
		daemon off; master_process off; pid nginx.pid; error_log stderr;
		events {}
		http {
			types { text/html html; }
			gzip on;
			access_log %s;
			client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
			uwsgi_temp_path uwsgi; scgi_temp_path scgi;
			include %s;
		}`, accessLog, included))
	return s.start(s.command("nginx", "-p", s.Dir, "-c", main), endpoint{"tcp", address})
}

func (s sandbox) startCaddy(program, file string, edits ...string) endpoint {
	s.T.Helper()
	address := freePort(s.T)
	_, port, err := net.SplitHostPort(address)
	must(s.T, err)
	// The debug level logs the most that Caddy can.
	const global, options = "\n{\n", "admin off\nauto_https off\ngrace_period 1s\ndebug\n"
	edits = append(edits, docSocket, s.Socket, ":8080", ":"+port, global, global+options)
	main := s.WriteFile("Caddyfile", example(s.T, file, edits...))
	return s.start(s.command(program, "run", "--config", main), endpoint{"tcp", address})
}

func (s sandbox) startTraefik(file string, edits ...string) endpoint {
	s.T.Helper()
	address := freePort(s.T)
	dynamic := s.WriteFile("dynamic.yaml", example(s.T, file, edits...))
	static := s.WriteFile("static.yaml", fmt.Sprintf(`
global: {checkNewVersion: false, sendAnonymousUsage: false}
log: {level: WARN}
accessLog: {}
entryPoints: {web: {address: %q, transport: {lifeCycle: {graceTimeOut: 1s}}}}
providers: {providersThrottleDuration: 1ms, file: {filename: %q}}
`, address, dynamic))
	e := s.start(s.command("traefik", "--configFile", static), endpoint{"tcp", address})
	rig.Eventually(s.T, "Traefik has its routers", func() bool { return e.get(s.T, "/").status != 404 })
	return e
}

func (s sandbox) startHAProxy(file string, edits ...string) endpoint {
	s.T.Helper()
	address := freePort(s.T)
	script := s.WriteFile("haproxy.lua", example(s.T, "haproxy.lua"))
	edits = append(edits, docSocket, s.Socket, docProxy, address, "/etc/haproxy/haproxy.lua", script,
		"user haproxy", "", "group tokend-clients", "")
	main := s.WriteFile("haproxy.cfg", example(s.T, file, edits...))
	return s.start(s.command("haproxy", "-db", "-f", main), endpoint{"tcp", address})
}

// logs returns all that the programs in the sandbox have logged so far.
func (s sandbox) logs() string {
	s.T.Helper()
	paths, err := filepath.Glob(filepath.Join(s.Dir, "*.log"))
	must(s.T, err)
	var all strings.Builder
	for _, path := range paths {
		text, err := os.ReadFile(path)
		must(s.T, err)
		all.Write(text)
	}
	return all.String()
}
