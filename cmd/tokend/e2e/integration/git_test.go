//go:build integration

package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestGitThroughNginx(t *testing.T) {
	s := newSandbox(t)
	passwords := map[string]string{
		"reader":   s.run("create", "reader", "--scope", "git"),
		"writer":   s.run("create", "writer", "--scope", "git,git-push"),
		"outsider": s.run("create", "outsider"),
		"stranger": "wrong",
	}
	daemon := s.serve("--guess-rate", "1")

	// git's credential helper supplies the password, as a user's would.
	git := func(user string, args ...string) (string, error) {
		cmd := s.command("git", append([]string{
			"-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "init.defaultBranch=main",
			"-c", "http.extraHeader=X-Token-Id: forged", "-c", "http.extraHeader=X-Token-Scopes: forged",
			"-c", "http.extraHeader=X-Token-Expires: forged", "-c", "http.extraHeader=Proxy: forged",
			"-c", `credential.helper=!f() { echo "username=$ID"; echo "password=$TOKEN"; }; f`,
		}, args...)...)
		cmd.Env = append(cmd.Env, "GIT_CONFIG_NOSYSTEM=1", "GIT_TERMINAL_PROMPT=0", "ID="+user, "TOKEN="+passwords[user])
		out, err := cmd.CombinedOutput()
		return strings.TrimSpace(string(out)), err
	}
	works := func(user string, args ...string) string {
		t.Helper()
		out, err := git(user, args...)
		if err != nil {
			t.Fatalf("git %s: %v\n%s", args, err, out)
		}
		return out
	}
	fails := func(want, user string, args ...string) {
		t.Helper()
		if out, err := git(user, args...); err == nil || !strings.Contains(out, want) {
			t.Errorf("git %s as %s: got %v, %q; want %q", args, user, err, out, want)
		}
	}

	works("", "init", "--bare", "repos/app.git")
	hook := s.write("repos/app.git/hooks/pre-receive", "#!/bin/sh\nenv > pushed.env\n")
	must(t, os.Chmod(hook, 0o700))
	fcgi := endpoint{"unix", filepath.Join(s.Dir, "fcgiwrap.sock")}
	s.start(s.command("fcgiwrap", "-s", "unix:"+fcgi.address), fcgi)
	front := s.nginx("nginx-git.conf", "/srv/git", filepath.Join(s.Dir, "repos"), "/run/fcgiwrap.socket", fcgi.address,
		"/usr/lib/git-core", works("", "--exec-path"))
	remote := "http://" + front.address + "/app.git"

	// Past a megabyte, git sends its pack in chunks.
	content := strings.Repeat("x", 2<<20)
	works("writer", "clone", remote, "first")
	s.write("first/large", content)
	works("", "-C", "first", "-c", "core.compression=0", "add", "large")
	works("", "-C", "first", "commit", "-m", "Add a file")
	fails("error: 403", "reader", "-C", "first", "push", "origin", "HEAD")
	works("writer", "-C", "first", "-c", "core.compression=0", "push", "origin", "HEAD")

	env, err := os.ReadFile(filepath.Join(s.Dir, "repos/app.git/pushed.env"))
	must(t, err)
	if text := string(env); !strings.Contains(text, "REMOTE_USER=writer\n") || !strings.Contains(text, "HTTP_X_TOKEN_SCOPES=git git-push\n") ||
		strings.Contains(text, "AUTHORIZATION") || strings.Contains(text, "forged") {
		t.Errorf("the hook's environment is:\n%s", text)
	}

	works("reader", "clone", remote, "second")
	if got, err := os.ReadFile(filepath.Join(s.Dir, "second/large")); err != nil || string(got) != content {
		t.Errorf("the clone has %d bytes of the file: %v", len(got), err)
	}
	fails("Authentication failed", "stranger", "clone", remote, "third")
	fails("error: 403", "outsider", "clone", remote, "third")

	for _, target := range []string{"/app.git/git-receive%2dpack", "/app.git//git-receive-pack", "/app.git/x/../git-receive-pack?service=git-upload-pack"} {
		front.send(t, "POST", target, "", basic("reader", passwords["reader"]), contentLength("")).want(t, 403)
	}

	s.run("revoke", "reader")
	fails("Authentication failed", "reader", "-C", "second", "fetch")

	// git forgets a stored password at a 401, so an outage must not look like one.
	s.exhaustGuessBudget(func(id, secret string) bool { return front.get(t, "/app.git/HEAD", basic(id, secret)).status == 429 })
	s.breakStore()
	fails("error: 503", "writer", "-C", "first", "fetch")
	must(t, daemon.Stop())
	fails("error: 503", "writer", "-C", "first", "fetch")
}
