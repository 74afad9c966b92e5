package main

import (
	"crypto/sha1"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/crypto/bcrypt"

	"github.com/tokend/tokend/cmd/tokend/e2e/internal/rig"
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
	server {
		listen unix:%[1]s/nginx.sock;
		auth_basic bench;
		auth_basic_user_file %[1]s/htpasswd;
		location / { empty_gif; } # "return" would answer before the check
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
	echoReply = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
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

func (b *bench) startNginx(a account) (socket string, err error) {
	program, err := findPeer("nginx", "Debian's nginx-light")
	digest := sha1.Sum([]byte(a.secret))
	err = errors.Join(err,
		b.write("htpasswd", a.id+":{SHA}"+base64.StdEncoding.EncodeToString(digest[:])+"\n"),
		b.write("nginx.conf", fmt.Sprintf(nginxConfig, b.dir)))
	if err != nil {
		return "", err
	}
	return b.startPeer(b.dir+"/nginx.sock", exec.Command(program, "-e", "stderr", "-c", b.dir+"/nginx.conf"))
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

func (b *bench) startEcho() (socket string, err error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	return b.startPeer(b.dir+"/echo.sock", exec.Command(self, "-echo", b.dir+"/echo.sock"))
}

// serveEcho answers whatever it reads with 200: the most that a Go server can do on a socket.
func serveEcho(socket string) error {
	l, err := net.Listen("unix", socket)
	for err == nil {
		var conn net.Conn
		if conn, err = l.Accept(); err == nil {
			go func() {
				defer conn.Close()
				request, reply := make([]byte, 4096), []byte(echoReply)
				for {
					if _, err := conn.Read(request); err != nil {
						return
					}
					if _, err := conn.Write(reply); err != nil {
						return
					}
				}
			}()
		}
	}
	return err
}
