package importfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

const (
	shaHash   = "{SHA}vIiL0vn/3cHBh2Lq0foqExmXAn8="
	key32     = "A9yXxITl4xphDpSu4Z+0+o7o7zT5M9IqUvAIFm9rA2s="
	key64     = "vlN7d4RDj8IHJa+kXutLioCow4LAeFu6srgWa7xoWn22qqWvV4aT3t5Nu1qzlyo85nSBrxYv/sUp/3zuezZNUw=="
	kafka256  = "salt=c2FsdA==,stored_key=" + key32 + ",server_key=" + key32 + ",iterations=4096"
	kafka512  = "iterations=4096,server_key=" + key64 + ",stored_key=" + key64 + ",salt=c2FsdA=="
	scramHash = "SCRAM-SHA-256$4096:c2FsdA==$" + key32 + ":" + key32
)

type reader func([]byte) (*Source, error)

func sample(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("../../testdata/import", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// withUserCfg reads a token.shadow with the given user.cfg.
func withUserCfg(text string) reader {
	return func(data []byte) (*Source, error) {
		cfg, err := ParseUserCfg([]byte(text))
		if err != nil {
			return nil, err
		}
		return Proxmox(data, cfg)
	}
}

// withTokens reads a user.cfg with the given token.shadow.
func withTokens(text string) reader {
	return func(data []byte) (*Source, error) { return withUserCfg(string(data))([]byte(text)) }
}

// outline gives all that a source says, but for line numbers.
func outline(t *testing.T, read reader, text string) []string {
	t.Helper()
	source, err := read([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	var lines []string
	for _, a := range source.Accounts {
		line := a.ID + " " + a.Hash.Scheme() + a.Plaintext
		if a.Comment != "" {
			line += " (" + a.Comment + ")"
		}
		if !a.Expires.IsZero() {
			line += " until " + a.Expires.Format(time.DateOnly)
		}
		if len(a.Scopes) > 0 {
			line += fmt.Sprint(" ", a.Scopes)
		}
		if !a.Rate.IsZero() {
			line += " at " + a.Rate.String()
		}
		if len(a.CIDRs) > 0 {
			line += fmt.Sprint(" from ", a.CIDRs)
		}
		if a.Disabled {
			line += " disabled"
		}
		lines = append(lines, line)
	}
	for i, remarks := range [][]manage.Remark{source.Unsupported, source.Repeated, source.Warnings} {
		for _, r := range remarks {
			lines = append(lines, r.ID+" is "+[]string{"unsupported", "repeated", "doubtful"}[i])
		}
	}
	return lines
}

func TestSamplesHoweverTheyAreSaved(t *testing.T) {
	proxmox := []string{
		"backup@pbs!nightly yescrypt (nightly job) until 2100-01-01",
		"backup@pbs!old yescrypt until 2023-11-14",
		"backup@pbs!orphan yescrypt disabled",
		"backup@pbs!paused yescrypt disabled",
		"left@pbs!laptop yescrypt disabled",
		"ops@example.org@ldap!sync sha256crypt",
		"root@pam!monitoring yescrypt",
		"backup@pbs!orphan is doubtful",
	}
	for _, s := range []struct {
		file, comment string
		read          reader
		want          []string
	}{
		{"htpasswd", "# a: b", Htpasswd, []string{
			"deploy bcrypt", "mirror apr1 (read-only mirror)", "jürgen sha512crypt", "legacy sha1", "plain typed-in-clear", "deploy is repeated",
		}},
		{"userlist.txt", `; "a" "b"`, PgBouncer, []string{"app scram-sha-256", `report "ro" clear-text`}},
		{"dovecot-users", "# a:b", Dovecot, []string{
			"ada@example.org sha512crypt", "bo@example.org bcrypt", "cy@example.org argon2id", "left@example.org ssha disabled",
			"scanner@example.org scram-sha-256 from [192.0.2.0/24 2001:db8::/32]", "test@example.org test-pass", "bo@example.org is repeated",
		}},
		{"kafka-scram.txt", "# a b", Kafka, []string{"producer scram-sha-256", "consumer scram-sha-512"}},
		{"proxmox-backup/user.cfg", "# enable false", withTokens(sample(t, "proxmox-backup/token.shadow")), proxmox},
		{"proxmox-backup/token.shadow", "", withUserCfg(sample(t, "proxmox-backup/user.cfg")), proxmox},
	} {
		clean := sample(t, s.file)
		newline := func(with string) string { return strings.ReplaceAll(clean, "\n", with) }
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(newline("\r\n"))
		if err != nil {
			t.Fatal(err)
		}
		for name, text := range map[string]string{
			"clean":           clean,
			"CRLF":            newline("\r\n"),
			"byte order mark": "\ufeff" + clean,
			"joined by cat":   newline("\n\ufeff"),
			"UTF-16":          utf16,
			"no last newline": strings.TrimRight(clean, "\n"),
			"blank lines":     "\n" + newline("\n \n"),
			"comments":        newline("\n" + s.comment + "\n"),
			"trailing spaces": newline(" \t\n"),
			"indented":        newline("\n  "),
			"spaces for tabs": strings.ReplaceAll(clean, "\t", "    "),
		} {
			t.Run(s.file+"/"+name, func(t *testing.T) {
				if got := outline(t, s.read, text); !slices.Equal(got, s.want) {
					t.Errorf("got %q, want %q", got, s.want)
				}
			})
		}
	}
}

func TestMeaningOfLines(t *testing.T) {
	oneToken := withTokens(`{"u!x@pbs!t": "` + shaHash + `"}`)
	const user, token = "user: u!x@pbs\n", "token: u!x@pbs!t\n"
	for name, c := range map[string]struct {
		read       reader
		text, want string
	}{
		"htpasswd: no lines":                {Htpasswd, "", ""},
		"htpasswd: DES":                     {Htpasswd, "a:rqXexS6ZhobKA", "a is unsupported"},
		"htpasswd: bare text is no secret":  {Htpasswd, "a:hunter2", "a is unsupported"},
		"htpasswd: truncated hash":          {Htpasswd, "a:" + shaHash[:20], "a is unsupported"},
		"htpasswd: token-only hash":         {Htpasswd, "a:$sha256$" + strings.Repeat("0", 64), "a is unsupported"},
		"htpasswd: foreign digest":          {Htpasswd, "a:" + foreignPrefix + strings.Repeat("0", 64), "a is unsupported"},
		"htpasswd: empty plaintext":         {Htpasswd, "a:{PLAIN}", "a is unsupported"},
		"htpasswd: plaintext has no remark": {Htpasswd, "a:{PLAIN}hun:ter2", "a hun"},
		"htpasswd: space in a name":         {Htpasswd, "a b:" + shaHash + ":c:d", "a b sha1 (c:d)"},
		"htpasswd: locked first line wins":  {Htpasswd, "a:!\na:" + shaHash, "a is unsupported, a is repeated"},
		"htpasswd: loser need not verify":   {Htpasswd, "a:" + shaHash + "\na:!", "a sha1, a is repeated"},

		"pgbouncer: last line wins":   {PgBouncer, `"a" "old"` + "\n" + `"a" "new"`, "a new, a is repeated"},
		"pgbouncer: md5 hides others": {PgBouncer, `"a" "old"` + "\n" + `"a" "md5` + strings.Repeat("0f", 16) + `"`, "a is unsupported, a is repeated"},
		"pgbouncer: md5 as a prefix":  {PgBouncer, `"a" "md5rocks"`, "a md5rocks"},
		"pgbouncer: quotes, spaces":   {PgBouncer, `"a"` + "\t" + `""" x ;"; note`, `a " x ;`},
		"pgbouncer: no secret":        {PgBouncer, `"a" ""`, "a is unsupported"},
		"pgbouncer: damaged SCRAM":    {PgBouncer, `"a" "` + scramHash[:60] + `"`, "a is unsupported"},
		"pgbouncer: other hash":       {PgBouncer, `"a" "` + shaHash + `"`, "a is unsupported"},
		"pgbouncer: colon in a name":  {PgBouncer, `"a:b" "x"`, "a:b is unsupported"},

		"dovecot: no password":         {Dovecot, "a:::::::nopassword", "a is unsupported"},
		"dovecot: bare text":           {Dovecot, "a:hunter2", "a is unsupported"},
		"dovecot: bare hash":           {Dovecot, "a:$1$3U7t1YQU$QgIYSAtX0aMttqi4sOLDk1:1:1", "a md5crypt"},
		"dovecot: locked":              {Dovecot, "a:{CRYPT}!$1$3U7t1YQU$QgIYSAtX0aMttqi4sOLDk1", "a is unsupported"},
		"dovecot: encoded plaintext":   {Dovecot, "a:{PLAIN.B64}eA==", "a is unsupported"},
		"dovecot: two schemes":         {Dovecot, "a:{CRYPT}" + shaHash, "a is unsupported"},
		"dovecot: a shell is no limit": {Dovecot, "a:{plain}x:1:1:A:/a:/sbin/nologin", "a x"},
		"dovecot: nologin=n":           {Dovecot, "a:{PLAIN}x::::::userdb_a=b:c nologin=n reason=d", "a x disabled"},
		"dovecot: fail":                {Dovecot, "a:{PLAIN}x::::::fail", "a x disabled"},
		"dovecot: only local":          {Dovecot, "a:{PLAIN}x::::::allow_nets=local", "a is unsupported"},
		"dovecot: no nets":             {Dovecot, "a:{PLAIN}x::::::allow_nets=", "a is unsupported"},
		"dovecot: nets twice":          {Dovecot, "a:{PLAIN}x::::::allow_nets=::1 allow_nets=::2", "a is unsupported"},
		"dovecot: ends in colons":      {Dovecot, "a:{PLAIN}x::::::allow_nets=local,2001:db8::", "a x from [2001:db8::/128]"},
		"dovecot: real nets":           {Dovecot, "a:{PLAIN}x::::::allow_real_nets=::1", "a is unsupported"},
		"dovecot: proxy":               {Dovecot, "a:{PLAIN}x::::::proxy host=192.0.2.1", "a is unsupported"},

		"kafka: any order, spaced": {Kafka, "a\t" + strings.ReplaceAll(kafka512, ",", ", "), "a scram-sha-512"},
		"kafka: both mechanisms":   {Kafka, "a " + kafka256 + "\na " + kafka512, "a scram-sha-256, a is repeated"},
		"kafka: one line twice":    {Kafka, "a " + kafka256 + "\na " + kafka256, "a scram-sha-256, a is repeated"},
		"kafka: too costly":        {Kafka, "a " + kafka256 + "000", "a is unsupported"},

		"proxmox: no tokens":          {withUserCfg(""), "null", ""},
		"proxmox: DES":                {withUserCfg(""), `{"a@pbs!t": "rqXexS6ZhobKA"}`, "a@pbs!t is unsupported"},
		"proxmox: user ends sooner":   {oneToken, user + "\texpire 86400\n" + token + "\texpire 864000", "u!x@pbs!t sha1 until 1970-01-02"},
		"proxmox: token ends sooner":  {oneToken, user + "\texpire 864000\n" + token + "\texpire 86400", "u!x@pbs!t sha1 until 1970-01-02"},
		"proxmox: only the user ends": {oneToken, token + "\texpire 0\n" + user + "\texpire 86400", "u!x@pbs!t sha1 until 1970-01-02"},
		"proxmox: user's details":     {oneToken, user + "\temail a@b\n\tcomment user: c\n\tenable On\n" + token, "u!x@pbs!t sha1"},
		"proxmox: no-break space":     {oneToken, user + token + "\tenable\u00a0no", "u!x@pbs!t sha1 disabled"},
		"proxmox: user not listed":    {oneToken, token, "u!x@pbs!t sha1 disabled, u!x@pbs!t is doubtful"},
		"proxmox: root disabled": {
			withUserCfg("user: root@pam\n\tenable no\n\ntoken: root@pam!t"), `{"root@pam!t": "` + shaHash + `"}`, "root@pam!t sha1 disabled",
		},
	} {
		t.Run(name, func(t *testing.T) {
			if got := strings.Join(outline(t, c.read, c.text), ", "); got != c.want {
				t.Errorf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestMalformedLines(t *testing.T) {
	for _, f := range []struct {
		read  reader
		first string
		cause map[string]string
	}{
		{Htpasswd, "a:" + shaHash, map[string]string{
			"hunter2":                        "NAME:HASH",
			"hunter2:":                       "NAME:HASH",
			`"b" "hunter2:x"`:                "NAME:HASH",
			":{PLAIN}hunter2":                "empty",
			"hunter2 :" + shaHash:            "space",
			"hunter2\x1b:" + shaHash:         "control",
			"hunter2\xfc:" + shaHash:         "UTF-8",
			"b:" + shaHash + ":hunter2\xfc":  "UTF-8",
			"b:{PLAIN}hunter2\x00":           "NUL",
			"# hunter2\rb:" + shaHash + "\r": "carriage return",
		}},
		{Dovecot, "a:" + shaHash, map[string]string{"hunter2": "NAME:", `"b" "hunter2:x"`: "NAME:"}},
		{PgBouncer, `"a" "x"`, map[string]string{
			`# hunter2`:       "stops reading",
			`#"b" "hunter2"`:  "stops reading",
			`b hunter2`:       `"NAME"`,
			`"b" hunter2`:     `"NAME"`,
			`"hunter2"`:       `"NAME"`,
			`"b""hunter2"`:    `"NAME"`,
			`"b" "hunter2`:    `"NAME"`,
			`"b" "hunter2""`:  `"NAME"`,
			`"b" "hunter2"x"`: `"NAME"`,
			`"" "hunter2"`:    "empty",
		}},
		{Kafka, "a " + kafka256, map[string]string{
			"hunter2":                                           "NAME salt=",
			kafka256:                                            "NAME salt=",
			"b hunter2 " + kafka256:                             "NAME salt=",
			"b " + kafka256 + ",salt=c2FsdA==":                  "NAME salt=",
			"b " + kafka256 + ",password=hunter2":               "NAME salt=",
			"b " + kafka256[len("salt=c2FsdA==,"):]:             "NAME salt=",
			"b " + kafka256 + "hunter2":                         "iterations",
			"b " + kafka512 + "hunter2":                         "base64",
			"b " + strings.Replace(kafka512, key64, key32, 1):   "32 or 64",
			"a " + strings.Replace(kafka256, "4096", "8192", 1): "line 1 has another",
		}},
		{withTokens("null"), "token: a@pbs!t", map[string]string{
			"\tenabel hunter2":         "properties",
			"\tEnable false":           "properties",
			"group: hunter2":           "properties",
			"\tenable hunter2":         "true or false",
			"\texpire hunter2":         "seconds",
			"\texpire -1":              "seconds",
			"\texpire 253402300800":    "seconds",
			"\tcomment hunter2\xfc":    "UTF-8",
			"token: a@pbs!t":           "twice",
			"token:":                   "NAME@REALM",
			"user: root@pam # hunter2": "NAME@REALM",
			`user: "root@pam"`:         "NAME@REALM",
			"user: root@pam!hunter2":   "NAME@REALM",
			"token: root@pam":          "NAME@REALM",
			"user: hunter2\x1b@pam":    "control",
			"user:hunter2@pve:1:0::::": "Proxmox VE",
		}},
		{withTokens("null"), "token: a@pbs!t\n\tenable false", map[string]string{"\tenable true": "twice"}},
		{withTokens("null"), "user: a@pbs\n#token: a@pbs!t", map[string]string{"\tenable false": `"token: ID"`}},
		{withUserCfg(""), `{"a": "b",`, map[string]string{`"c": hunter2}`: "JSON", `"a": "hunter2"}`: "twice"}},
	} {
		prefix := fmt.Sprint("line ", strings.Count(f.first, "\n")+3)
		for line, cause := range f.cause {
			source, err := f.read([]byte(f.first + "\n\n" + line + "\n"))
			if source != nil || err == nil {
				t.Errorf("%q is accepted", line)
			} else if text := err.Error(); !strings.HasPrefix(text, prefix) || !strings.Contains(text, cause) || strings.Contains(text, "hunter2") {
				t.Errorf("%q: got %q, want %s and %q, and none of its text", line, text, prefix, cause)
			}
		}
	}
}

func TestProxmoxRefusesOtherJSON(t *testing.T) {
	for text, cause := range map[string]string{
		`{"version": 1, "tokens": {}}`: "tokend's own format",
		`{"a\n": "` + shaHash + `"}`:   "control character",
	} {
		if _, err := Proxmox([]byte(text), UserCfg{}); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", text, err, cause)
		}
	}
}

// Package manage refuses such an account. A line that never gets there is still listed.
func TestATokenInTheNameOfASkippedLineIsNotShown(t *testing.T) {
	token := string(secret.Generate())
	for text, read := range map[string]reader{
		token + ":unsupported":                       Htpasswd,
		token + ":" + shaHash + "\n" + token + ":x":  Dovecot,
		`"a:` + token + `" "x"`:                      PgBouncer,
		`{"` + token + `@pbs!t": "` + shaHash + `"}`: withUserCfg(""),
		"id,hash\n" + token + ",x":                   CSV,
	} {
		source, err := read([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		remarks := slices.Concat(source.Unsupported, source.Repeated, source.Warnings)
		if len(remarks) != 1 || strings.Contains(remarks[0].ID, token[17:]) {
			t.Errorf("%q: got %+v", text, remarks)
		}
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestLimits(t *testing.T) {
	if _, err := ReadAll(endless{}); !errors.Is(err, ErrTooLarge) {
		t.Errorf("an endless file: got %v", err)
	}
	if data, err := ReadAll(io.LimitReader(endless{}, maxFileSize)); err != nil || len(data) != maxFileSize {
		t.Errorf("a file at the limit: got %d bytes and %v", len(data), err)
	}
	if _, err := Htpasswd([]byte(strings.Repeat("a:{PLAIN}b\n", maxAccounts+1))); !errors.Is(err, errTooMany) {
		t.Errorf("too many lines: got %v", err)
	}
}
