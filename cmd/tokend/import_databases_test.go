//go:build integration

package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// insertKeys returns SQL that fills api_keys with the keys of keys.csv. The
// arguments are a database's own forms of bytes and of a list.
func insertKeys(bytes, list string) string {
	var rows []string
	for _, key := range [][4]string{
		{"acme", "784a2bf4c02f8634845a3c18b8f2eb2d1142161600fd9e23ea4b6425b43ad561", "read,write", `NULL, false, 'Acme Ltd, production'`},
		{"globex", "23a0530459d115780e2a659fa5e72943789701778d60e1f9da3e0bee98151089", "read", `'2040-06-30 00:00:00', false, NULL`},
		{"initech", "a1f1f92f46ae4b5551b49a6aecda3b139bdd09438ceec77a87c0a63cdd6cef21", "read", `'2024-01-31 00:00:00', NULL, ''`},
		{"umbrella", "209ebb33c9aac3591b97c1f2726ad209b16190e1740a6c183e4551f558b13913", "read", `NULL, true, 'unpaid'`},
		{"müller-ci", "206a99e469054ae1faeb9e22419cbd1e5dc3938700d3a2c2287989fab7492395", "deploy", `NULL, false, NULL`},
	} {
		rows = append(rows, fmt.Sprintf("('%s', "+bytes+", "+list+", %s)", key[0], key[1], key[2], key[3]))
	}
	return "INSERT INTO api_keys VALUES " + strings.Join(rows, ", ")
}

// checkExport runs a command that imports into a new store, and checks that it
// stored the sample's keys with their scopes and expiry.
func checkExport(t *testing.T, dir string, env []string, command string) {
	t.Helper()
	store := t.TempDir()
	t.Log(command)
	succeed(t, shellWithTokend(dir, store, env, command))
	checkSampleKeys(t, store)
	shown := succeed(t, shellWithTokend(dir, store, env, `tokend list --json | tr -d ' \n'`))
	for _, want := range []string{`"scopes":["read","write"]`, `"expires":"2040-06-30T00:00:00Z"`, `"expires":"2024-01-31T00:00:00Z"`} {
		if !strings.Contains(shown, want) {
			t.Errorf("%s is not in %s", want, shown)
		}
	}
}

const intoTokend = " | tokend import - --from csv"

func TestExportsOfSQLiteImport(t *testing.T) {
	dir := t.TempDir()
	succeed(t, exec.Command("sqlite3", filepath.Join(dir, "app.db"),
		"CREATE TABLE api_keys (name, digest, scopes, expires, disabled, comment)", insertKeys("X'%s'", "'%s'")))
	checkExport(t, dir, nil, recipe(t, "sqlite3 -csv"))

	const query = ` app.db 'SELECT name AS id, hex(digest) AS sha256, scopes, expires, disabled, comment FROM api_keys'`
	for _, mode := range []string{"-cmd '.mode csv'", "-csv -nullvalue NULL", "-csv -separator ';'", "-list", "-tabs", "-markdown", "-table"} {
		checkExport(t, dir, nil, "sqlite3 -header "+mode+query+intoTokend)
	}
	checkExport(t, dir, nil, `sqlite3 -csv -header app.db "SELECT name AS id, quote(digest) AS sha256, disabled,
		json('[\"' || replace(scopes, ',', '\",\"') || '\"]') AS scopes, strftime('%s', expires) AS expires FROM api_keys"`+intoTokend)

	for export, cause := range map[string]string{
		"-csv" + query:            "needs -csv -header",
		"-column -header" + query: "needs -csv -header",
		"-json" + query:           "needs -csv -header",
		"-csv -header app.db 'SELECT name AS id, digest AS sha256 FROM api_keys'": "line 2: sha256: it holds raw bytes",
	} {
		out, err := shellWithTokend(dir, t.TempDir(), nil, "sqlite3 "+export+intoTokend).CombinedOutput()
		if err == nil || !strings.Contains(string(out), cause) {
			t.Errorf("%s: got %v and %s, want %q", export, err, out, cause)
		}
	}
}

func TestExportsOfPostgreSQLImport(t *testing.T) {
	dir, env := startPostgreSQL(t)
	setup := shellWithTokend(dir, dir, env, "psql -X -v ON_ERROR_STOP=1")
	setup.Stdin = strings.NewReader(`
		CREATE TABLE api_keys (name text, digest bytea, scopes text[], expires timestamptz, disabled boolean, comment text);
		` + insertKeys(`'\x%s'`, "'{%s}'") + `;
		CREATE ROLE app LOGIN PASSWORD 'app-pass';
		CREATE ROLE "temp, ""x""" LOGIN PASSWORD 'temp-pass' VALID UNTIL '2040-06-30 12:00+02';
		CREATE ROLE former LOGIN PASSWORD 'former-pass' VALID UNTIL '2020-01-01';
		CREATE ROLE ancient LOGIN PASSWORD 'ancient-pass' VALID UNTIL '-infinity';
		CREATE ROLE lasting LOGIN PASSWORD 'lasting-pass' VALID UNTIL 'infinity';
		CREATE ROLE barred NOLOGIN PASSWORD 'barred-pass';
		CREATE TABLE rest_framework_api_key_apikey (id varchar(150), prefix varchar(8), hashed_key varchar(150),
			created timestamptz, name varchar(50), revoked boolean, expiry_date timestamptz);
		INSERT INTO rest_framework_api_key_apikey
		SELECT prefix, prefix, 'sha512$$' || encode(sha512((prefix || '.` + sampleKey + `')::bytea), 'hex'),
			'2024-05-01 10:00:00.123456+00', 'a "name", too', revoked, expiry::timestamptz
		FROM (VALUES ('LiveKey1', false, NULL), ('Revoked1', true, NULL), ('Expired1', false, '2025-01-01')) AS k (prefix, revoked, expiry)`)
	succeed(t, setup)
	checkExport(t, dir, env, recipe(t, "psql -X --csv -c 'SELECT name"))

	const query = "SELECT name AS id, digest AS sha256, scopes, expires, disabled, comment FROM api_keys"
	for _, export := range []string{
		`psql -X -c "` + query + `"`,
		`psql -XA -c "` + query + `"`,
		`PGTZ=Asia/Kolkata psql -X --csv -c "` + query + `"`,
		`psql -X -c "COPY (` + query + `) TO STDOUT (FORMAT csv, HEADER, FORCE_QUOTE *, NULL 'NULL')"`,
		`psql -X -c "COPY (` + query + `) TO STDOUT (HEADER)"`,
		`psql -X --csv -c "SELECT name AS id, encode(digest, 'base64') AS sha256, to_json(scopes) AS scopes,
			extract(epoch FROM expires) AS expires, disabled::text FROM api_keys"`,
	} {
		checkExport(t, dir, env, export+intoTokend)
	}

	store := t.TempDir()
	succeed(t, shellWithTokend(dir, store, env, recipe(t, "pg_authid")))
	for role, want := range map[string]string{
		"app": "accepted", "lasting": "accepted", "former": "expired", "ancient": "expired", "barred": "disabled",
	} {
		wantVerdict(t, store, role+"-pass", want, role)
	}
	wantVerdict(t, store, "temp-pass", `"expires": "2040-06-30T10:00:00Z"`, `temp, "x"`, "--json")

	succeed(t, shellWithTokend(dir, store, env, recipe(t, "rest_framework_api_key")))
	for prefix, want := range map[string]string{
		"LiveKey1": "accepted: LiveKey1", "Revoked1": "disabled", "Expired1": "expired", "Unknown1": "invalid",
	} {
		wantVerdict(t, store, prefix+"."+sampleKey, want)
	}
}

func TestExportsOfMariaDBImport(t *testing.T) {
	dir, env := startMariaDB(t)
	setup := shellWithTokend(dir, dir, env, "mysql --default-character-set=utf8mb4")
	setup.Stdin = strings.NewReader(`CREATE DATABASE app CHARACTER SET utf8mb4; USE app;
		CREATE TABLE users (id bigint unsigned);
		INSERT INTO users VALUES (1);
		CREATE TABLE personal_access_tokens (id bigint unsigned, tokenable_type varchar(255), tokenable_id bigint unsigned,
			name text, token varchar(64), abilities text, expires_at timestamp NULL, created_at timestamp NULL);
		SET @user = 'App\\Models\\User', @key = '` + sampleKey + `';
		INSERT INTO personal_access_tokens VALUES
			(7, @user, 1, '"my\tlaptop\\n\né', SHA2(CONCAT(@key, 7), 256), '["*"]', NULL, '2024-05-01 10:00:00'),
			(8, @user, 1, 'phone"', SHA2(CONCAT(@key, 8), 256), '["orders:read","read"]', NULL, NULL),
			(9, @user, 1, 'old', SHA2(CONCAT(@key, 9), 256), '[]', '2025-01-01', NULL),
			(10, @user, 2, 'of a deleted user', SHA2(CONCAT(@key, 10), 256), '["*"]', NULL, NULL),
			(11, 'App\\Models\\Team', 1, 'of no user', SHA2(CONCAT(@key, 11), 256), '["*"]', NULL, NULL);
		SET time_zone = '+00:00';
		CREATE TABLE api_keys (name text, digest binary(32), scopes json, expires datetime, disabled boolean, comment text);
		` + insertKeys("X'%s'", `CONCAT('["', REPLACE('%s', ',', '", "'), '"]')`))
	succeed(t, setup)
	checkExport(t, dir, env, recipe(t, "time_zone"))
	checkExport(t, dir, env, `mysql --default-character-set=utf8mb4 --binary-as-hex app -e '
		SELECT name AS id, digest AS sha256, scopes, expires, disabled, comment FROM api_keys'`+intoTokend)

	store := t.TempDir()
	succeed(t, shellWithTokend(dir, store, env, recipe(t, "personal_access_tokens")))
	for id, want := range map[string]string{
		"7": "accepted: sanctum-7", "8": "refused: scope", "9": "expired", "10": "disabled", "11": "invalid",
	} {
		wantVerdict(t, store, id+"|"+sampleKey+id, want, "--scope", "write")
	}
	shown := succeed(t, tokendIn(store, "", "show", "sanctum-7", "--json"))
	for _, want := range []string{`"comment": "\"my\tlaptop\\n\né"`, `"owner": "user-1"`, `"created": "2024-05-01T10:00:00Z"`} {
		if !strings.Contains(shown, want) {
			t.Errorf("%s is not in %s", want, shown)
		}
	}
}

// startMariaDB starts a server that listens only on a unix socket in dir,
// and returns the variables that lead mysql to it.
func startMariaDB(t *testing.T) (dir string, env []string) {
	h := rig.NewHost(t)
	dir, socket := h.Dir, filepath.Join(h.Dir, "mysql.sock")
	rig.Must(t, os.Mkdir(filepath.Join(dir, "data"), 0o700))
	h.StartListening("mariadb", exec.Command("/usr/sbin/mariadbd", "--no-defaults", "--user=root", "--skip-networking",
		"--skip-grant-tables", "--datadir="+dir+"/data", "--socket="+socket, "--default-time-zone=+05:00",
		"--innodb-log-file-size=4M"), "unix", socket)
	h.WriteFile("my.cnf", "[client]\nsocket="+socket+"\n")
	return dir, []string{"MYSQL_HOME=" + dir}
}

// startPostgreSQL starts a server that listens only on a unix socket in dir,
// and returns the variables that lead psql to it.
func startPostgreSQL(t *testing.T) (dir string, env []string) {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin") // the pattern is well-formed
	if len(found) == 0 {
		t.Fatal("this test needs Debian's package postgresql")
	}
	dir, err := os.MkdirTemp("", "tokend-pg") // t.TempDir can be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	var attributes syscall.SysProcAttr
	if os.Geteuid() == 0 { // PostgreSQL refuses to run as root
		const nobody = 65534
		attributes.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
		if err := os.Chown(dir, nobody, nobody); err != nil {
			t.Fatal(err)
		}
	}
	run := func(program string, args ...string) {
		cmd := exec.Command(filepath.Join(found[0], program), append(args, "-D", "data")...)
		cmd.Dir, cmd.SysProcAttr = dir, &attributes
		succeed(t, cmd)
	}
	run("initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "postgres", "-A", "trust")
	run("pg_ctl", "start", "-l", "log", "-o", "-c listen_addresses= -c fsync=off -c timezone=UTC -p 5432 -k "+dir)
	t.Cleanup(func() { run("pg_ctl", "stop", "-m", "immediate") })
	return dir, []string{"PGHOST=" + dir, "PGPORT=5432", "PGUSER=postgres"}
}
