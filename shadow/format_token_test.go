package shadow_test

import (
	"strings"
	"testing"
	"time"
)

// lockedEntries are members of "tokens", each with the cause that locks it.
// "hunter2" stands for a secret in the wrong place.
var lockedEntries = []struct{ member, cause string }{
	{`"x": {}`, `"hash" is missing`},
	{`"x": "hunter2"`, "must be an object"},
	{`"x": null`, "must be an object, not null"},
	{`"x": [` + plain + `]`, "must be an object"},

	{`"x": {"hash": ""}`, "the hash is empty"},
	{`"x": {"hash": "hunter2"}`, "not a hash of any supported scheme"},
	{`"x": {"hash": "{SHA}W6ph5Mm5Pz8G"}`, `"hash": sha1 hash`},
	{`"x": {"hash": "SHA1hunter2"}`, `"hash": sha1 hash`},
	{`"x": {"hash": "$2y$31$` + strings.Repeat(".", 53) + `"}`, "cost"},
	{`"x": {"hash": 7}`, `"hash": must be a string`},
	{`"x": {"hash": "SHA256"}`, `needs its "key"`},
	{`"x": {"hash": "SHA1", "key": "hunter2"}`, `"key": must be 12 letters and digits`},
	{`"x": {"hash": "SHA1", "key": ""}`, `"key": must be 12 letters and digits`},

	{`"x": {"hash": "SHA1", "disabeld": true}`, `"disabeld": unknown field`},
	{`"x": {"hash": "SHA1", "Disabled": true}`, `"Disabled": unknown field`},
	{`"x": {"hash": "SHA1", "until": "PAST"}`, `"until": unknown field`},
	{`"x": {"hash": "SHA1", "hunter2": 1}`, "unknown field"},
	{`"x": {"hash": "SHA1", "": 1}`, "unknown field"},
	{`"x": {"hash": "SHA1", "disabled": true, "disabled": false}`, `"disabled": given twice`},
	{`"x": {"hash": "SHA1", "disabled": true, "dis\u0061bled": false}`, `"disabled": given twice`},
	{`"x": {"hash": "SHA1", "disabled": "true"}`, "must be true or false"},
	{`"x": {"hash": "SHA1", "disabled": 1}`, "must be true or false"},
	{`"x": {"hash": null}`, "not null"},
	{`"x": {"hash": "SHA1", "key": null}`, "not null"},
	{`"x": {"hash": "SHA1", "disabled": null}`, "not null"},
	{`"x": {"hash": "SHA1", "expires": null}`, "not null"},
	{`"x": {"hash": "SHA1", "created": null}`, "not null"},
	{`"x": {"hash": "SHA1", "scopes": null}`, "not null"},
	{`"x": {"hash": "SHA1", "previous": null}`, "not null"},
	{`"x": {"hash": "SHA1", "comment": null}`, "not null"},
	{`"x": {"hash": "SHA1", "meta": null}`, "not null"},
	{`"x": {"hash": "SHA1", "meta": []}`, `"meta": must be an object`},
	{"\"x\": {\"hash\": \"SHA1\", \"comment\": \"caf\xe9\"}", "not UTF-8"},
	{`"x": {"hash": "SHA1", "comment": "\ud800"}`, "not UTF-8"},

	{`"x": {"hash": "SHA1", "expires": "2030-01-01"}`, `"expires": must be an RFC 3339 time`},
	{`"x": {"hash": "SHA1", "expires": "2030-01-01T00:00:00"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "2030-02-30T00:00:00Z"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "2030-01-01T1:00:00Z"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "2030-01-01T00:00:00+24:00"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "0001-01-01T00:00:00Z"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "2030-01-01T00:00:00+0200"}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": "FUTURE\""}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": ""}`, "RFC 3339"},
	{`"x": {"hash": "SHA1", "expires": 1893456000}`, "must be a string"},
	{`"x": {"hash": "SHA1", "created": "hunter2"}`, `"created": must be an RFC 3339 time`},

	{`"x": {"hash": "FOREIGN0"}`, `"hash": foreign hash`},
	{`"x": {"hash": "FOREIGN", "key": "KEY1"}`, `a foreign token has no "key"`},
	{`"x": {"hash": "FOREIGN", "previous": [{"hash": "SHA1", "until": "FUTURE"}]}`, "more than one of its live secrets"},
	{`"x": {"hash": "SHA1", "cidrs": []}`, `"cidrs": cannot be empty`},
	{`"x": {"hash": "SHA1", "cidrs": "192.0.2.0/24"}`, `"cidrs": must be an array`},
	{`"x": {"hash": "SHA1", "cidrs": ["hunter2"]}`, `"cidrs": not an address`},
	{`"x": {"hash": "SHA1", "rate": "hunter2"}`, `"rate": a rate is`},
	{`"x": {"hash": "SHA1", "rate": 100}`, `"rate": must be a string`},
	{`"x": {"hash": "SHA1", "issues": true}`, `"issues": must be an object`},
	{`"x": {"hash": "SHA1", "issues": {"scopes": []}}`, `"prefix" must be the start of an id`},
	{`"x": {"hash": "SHA1", "issues": {"prefix": "a:"}}`, `"prefix" must be the start of an id`},
	{`"x": {"hash": "SHA1", "issues": {"prefix": "a", "max": 0}}`, `"max": must be a whole number`},
	{`"x": {"hash": "SHA1", "issues": {"prefix": "a", "scope": ["read"]}}`, `"issues": "scope": unknown field`},
	{`"x": {"hash": "$argon2id$v=19$m=8,t=1,p=1$c2FsdHNhbHQ$` + strings.Repeat("A", 27) + `"}`, "20 bytes, and tokend accepts 16 to 128 in steps of 8"},

	{`"": ` + plain, "cannot be empty"},
	{`"x:y": ` + plain, "colon"},
	{`"x ": ` + plain, "space"},
	{`"\u00a0x": ` + plain, "space"},
	{`"x\ny": ` + plain, "control character"},
	{`"x\u009by": ` + plain, "control character"},
	{"\"x\xff\": " + plain, "must be UTF-8"},
	{`"` + strings.Repeat("é", 128) + `": ` + plain, "longer than 255 bytes"},

	{`"x": {"hash": "SHA1", "scopes": "read"}`, "must be an array"},
	{`"x": {"hash": "SHA1", "scopes": [null]}`, "not null"},
	{`"x": {"hash": "SHA1", "scopes": [""]}`, "cannot be empty"},
	{`"x": {"hash": "SHA1", "scopes": ["-"]}`, `cannot be "-"`},
	{`"x": {"hash": "SHA1", "scopes": ["read", "hunter2 admin"]}`, "can hold only"},
	{`"x": {"hash": "SHA1", "scopes": ["` + strings.Repeat("s", 129) + `"]}`, "longer than 128"},

	{`"x": {"hash": "SHA1", "previous": {}}`, "must be an array"},
	{`"x": {"hash": "SHA1", "previous": [` + plain + `]}`, `"until" is missing`},
	{`"x": {"hash": "SHA1", "previous": [{"until": "PAST"}]}`, `"hash" is missing`},
	{`"x": {"hash": "SHA1", "previous": [{"hash": "SHA256", "until": "PAST"}]}`, `needs its "key"`},
	{`"x": {"hash": "SHA1", "previous": [{"hash": "SHA1", "until": "PAST", "scopes": []}]}`, `"previous": "scopes": unknown field`},
	{`"x": {"hash": "SHA1", "previous": [{"hash": "SHA1", "until": "FUTURE"}]}`, "more than one of its live secrets"},
	{`"x": {"hash": "SHA1", "previous": [` + strings.Repeat(ended+", ", 4) + ended + `]}`, "more than 4 earlier secrets"},
	{`"x": {"key": "KEY1", "hash": "SHA256", "previous": [{"key": "KEY1", "hash": "SHA256", "until": "PAST"}]}`, "one KEY"},
}

const ended = `{"hash": "SHA1", "until": "PAST"}`

func TestBadEntryLocksItselfAlone(t *testing.T) {
	now := time.Now()
	for _, test := range lockedEntries {
		t.Run(test.cause, func(t *testing.T) {
			snapshot := parse(t, file(`"before": `+plain, test.member, `"later": `+plain))
			if snapshot.Len() != 3 {
				t.Fatalf("%s: got %d entries", test.member, snapshot.Len())
			}
			for e := range snapshot.All() {
				_, hasSecret := e.Credential("", now)
				if neighbour := e.ID() == "before" || e.ID() == "later"; hasSecret != neighbour {
					t.Errorf("%s: %q has a live secret: %v", test.member, e.ID(), hasSecret)
				} else if !neighbour {
					wantError(t, e.Fault(now), test.cause)
					wantNoFileText(t, e.Fault(now))
				}
			}
		})
	}
}

func wantNoFileText(t *testing.T, err error) {
	t.Helper()
	if err != nil && (strings.Contains(err.Error(), "hunter") || strings.Contains(err.Error(), "W6ph5")) {
		t.Errorf("the error quotes the file: %v", err)
	}
}

// validEntries are at the edge of the rules, and within them.
var validEntries = []string{
	`"a b@c!d/é\"\\": ` + plain,
	`"` + strings.Repeat("i", 255) + `": ` + plain,
	`"version": ` + plain,
	`"x": {"hash": "FOREIGN", "cidrs": ["::ffff:192.0.2.7", "::/0"], "rate": "1/d", "issues": {"prefix": "a "}}`,
	`"x": {"h\u0061sh": "SHA1", "scopes": [], "previous": [], "comment": "", "disabled": false, "meta": {}}`,
	`"x": {"hash": "SHA1", "scopes": ["--", "A-z0.9_:", "dup", "dup", "` + strings.Repeat("s", 128) + `"]}`,
	`"x": {"hash": "SHA1", "expires": "2030-01-01t00:00:00.123456789z", "created": "1969-12-31T23:59:59-08:00"}`,
	`"x": {"hash": "SHA1", "comment": "two\nlines \ud83d\udd11 <&>"}`,
	`"x": {"hash": "SHA1", "meta": {"a": null, "a": [1e999, 12345678901234567890], "disabled": true, "half": "\ud800"}}`,
	`"x": {"hash": "SHA1", "previous": [` + strings.Repeat(ended+", ", 3) + ended + `]}`,
	`"x": {"key": "KEY1", "hash": "SHA256", "previous": [{"hash": "SHA1", "until": "FUTURE"}]}`,
}

func TestSoundEntriesAreLive(t *testing.T) {
	for _, member := range validEntries {
		for e := range parse(t, file(member)).All() {
			if _, ok := e.Credential("", time.Now()); !ok || e.Disabled() {
				t.Errorf("%s is not live: %v", member, e.Fault(time.Now()))
			}
		}
	}
}

func TestSharedKeyLocksEveryHolder(t *testing.T) {
	snapshot := parse(t, file(
		`"a": {"key": "KEY1", "hash": "SHA256"}`,
		`"b": {"key": "KEY2", "hash": "SHA256", "previous": [{"key": "KEY1", "hash": "SHA256", "until": "PAST"}]}`,
		`"c": {"key": "KEY1", "hash": "SHA256"}`,
		`"d": {"key": "KEY3", "hash": "SHA256"}`,
		`"e": {"typo": 1, "key": "KEY3", "hash": "SHA256"}`,
		`"f": {"key": "KEY4", "hash": "SHA256"}`,
	))
	for id, cause := range map[string]string{
		"a": "shares a KEY with", "b": `shares a KEY with "a"`, "c": `shares a KEY with "a"`, "d": `shares a KEY with "e"`, "e": "typo",
	} {
		wantError(t, snapshot.ByID(id).Fault(time.Now()), cause)
	}
	must(t, snapshot.ByID("f").Fault(time.Now()))
}
