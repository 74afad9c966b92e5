package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/crypto/bcrypt"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// Each peer is set up to be as fast as it can: no access log, no limit on
// keep-alive, and the least reply that its checks allow.
const (
	nginxConfig = `daemon off;
user root; # so that workers can read the scratch directory; ignored for other users
worker_processes auto;
pid %[1]s/nginx.pid;
events {}
http {
	access_log off;
	keepalive_requests 1000000000;
	client_body_temp_path %[1]s; proxy_temp_path %[1]s; fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s;
%[2]s}
`
	nginxMap = `	map_hash_max_size 1048576;
	map_hash_bucket_size 512;
	map $http_authorization $token_id {
		default "";
%[2]s	}
	server {
		listen unix:%[1]s/nginx.sock;
		location / {
			if ($token_id = "") { return 401; }
			return 200;
		}
	}
`
	// As many threads as tokend has loops. More would only compete with the load generator.
	haproxyConfig = `global
	nbthread %[2]d
	maxconn 256
frontend bench
	mode http
	timeout client 1m
	bind unix@%[1]s/haproxy.sock
	http-request set-var(txn.id) http_auth_bearer,sha2(256),hex,map_str(%[1]s/digests.map)
	http-request return status 200 if { var(txn.id) -m found }
	http-request return status 401
`
	nginxAuthRequest = `	upstream checker%[1]d {
		server unix:%[2]s;
		keepalive 32;
		keepalive_requests 1000000000;
	}
	server {
		listen unix:%[3]s;
		location / { auth_request /check; empty_gif; }
		location = /check {
			internal;
			proxy_pass http://checker%[1]d/v1/auth;
			proxy_http_version 1.1;
			proxy_pass_request_body off;
			proxy_set_header Content-Length "";
			proxy_set_header Connection "";
		}
	}
`
	caddyConfig = `{
	admin off
	auto_https off
	persist_config off
}
http:// {
	bind unix/%s
	basic_auth {
		%s %s
	}
	respond 200
}
`
)

// findPeer also looks in /usr/sbin, which is not on most users' PATH.
func findPeer(name, source string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not on PATH; install %s", name, source)
}

func (b *bench) startPeer(socket string, cmd *exec.Cmd) (string, error) {
	p, err := rig.Start(cmd, socket+".log")
	if err != nil {
		return "", err
	}
	b.stopLater(p)
	return socket, p.WaitListening("unix", socket)
}

func (b *bench) write(name, text string) error {
	return os.WriteFile(filepath.Join(b.dir, name), []byte(text), 0o600)
}

// startNginxMap looks the Authorization header up in a map of plaintext tokens.
func (b *bench) startNginxMap(accounts []account) (socket string, err error) {
	var lines strings.Builder
	for i, a := range accounts {
		fmt.Fprintf(&lines, "\t\t\"Bearer %s\" token-%d;\n", a.secret, i)
	}
	return b.runNginx(b.dir+"/nginx.sock", fmt.Sprintf(nginxMap, b.dir, &lines))
}

// startHAProxy looks a token's SHA-256 up in a map.
func (b *bench) startHAProxy(accounts []account) (socket string, err error) {
	var lines strings.Builder
	for i, a := range accounts {
		fmt.Fprintf(&lines, "%X token-%d\n", sha256.Sum256([]byte(a.secret)), i)
	}
	program, err := findPeer("haproxy", "Debian's haproxy")
	config := fmt.Sprintf(haproxyConfig, b.dir, max(runtime.NumCPU()/2, 1))
	if err = errors.Join(err, b.write("digests.map", lines.String()), b.write("haproxy.cfg", config)); err != nil {
		return "", err
	}
	return b.startPeer(b.dir+"/haproxy.sock", exec.Command(program, "-db", "-f", b.dir+"/haproxy.cfg"))
}

// startProxy runs one nginx with a socket for each of checkers, which it asks with auth_request.
func (b *bench) startProxy(checkers ...string) (sockets []string, err error) {
	var servers string
	for i, checker := range checkers {
		sockets = append(sockets, fmt.Sprintf("%s/proxy%d.sock", b.dir, i))
		servers += fmt.Sprintf(nginxAuthRequest, i, checker, sockets[i])
	}
	_, err = b.runNginx(sockets[len(sockets)-1], servers)
	return sockets, err
}

func (b *bench) runNginx(socket, servers string) (string, error) {
	program, err := findPeer("nginx", "Debian's nginx-light")
	if err = errors.Join(err, b.write("nginx.conf", fmt.Sprintf(nginxConfig, b.dir, servers))); err != nil {
		return "", err
	}
	return b.startPeer(socket, exec.Command(program, "-e", "stderr", "-c", b.dir+"/nginx.conf"))
}

// startCaddy's basic_auth caches by default, so bcrypt is paid once.
func (b *bench) startCaddy(a account) (socket string, err error) {
	socket = b.dir + "/caddy.sock"
	program, findErr := findPeer("caddy", "conda-forge's caddy")
	hash, err := bcrypt.GenerateFromPassword([]byte(a.secret), bcrypt.MinCost)
	if err = errors.Join(findErr, err, b.write("Caddyfile", fmt.Sprintf(caddyConfig, socket, a.id, hash))); err != nil {
		return "", err
	}
	cmd := exec.Command(program, "run", "--config", b.dir+"/Caddyfile")
	cmd.Env = append(os.Environ(), "XDG_DATA_HOME="+b.dir, "XDG_CONFIG_HOME="+b.dir)
	return b.startPeer(socket, cmd)
}
