package admin

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow/manage"
)

const refused = "refused"

// spellings has, for each field, texts and the JSON that show gives for them.
var spellings = map[string]map[string]string{
	"scopes": {"read": `["read"]`, "-": refused, "é": refused},
	"expires": {
		"2090-01-31": `"2090-01-31T00:00:00Z"`, "31 Jan 2090": `"2090-01-31T00:00:00Z"`, "NEVER": "null",
		"2090-01-31 14:30+02:00": `"2090-01-31T12:30:00Z"`, "2090-01-31T14:30:00": `"2090-01-31T14:30:00Z"`,
		"1896100200": `"2030-01-31T14:30:00Z"`, "1970-01-01T00:00:01Z": `"1970-01-01T00:00:01Z"`,
		"1970-01-01": refused, "1/2/2090": refused, "90": refused,
	},
	"comment": {"né, \"x\"": `"né, \"x\""`},
	"meta": {
		`{"plan": "pro"}`: `{"plan":"pro"}`, nested(32): nested(32),
		nested(33): refused, `[1]`: refused, `{"a":1,"a":2}`: refused,
	},
	"rate":  {"100/m": `"100/m"`, "100 / M": `"100/m"`, "NONE": `""`, "100": refused, "1 0/m": refused},
	"cidrs": {"192.0.2.7": `["192.0.2.7/32"]`, "::ffff:192.0.2.0/120": `["192.0.2.0/24"]`, "192.0.2.7/24": refused},
	"quota": {"1000/month": `"1000/month"`, "5 / D": `"5/d"`, "NONE": `""`, "5/m": refused},
	"owner": {"cust-acme": `"cust-acme"`, "a:b": refused},
}

func nested(depth int) string {
	return strings.Repeat(`{"a":`, depth) + "1" + strings.Repeat("}", depth)
}

func TestTheCommandLineTheAPIAndCSVReadEachFieldAlike(t *testing.T) {
	h := newHost(t)
	h.startAdmin()
	conn := h.Dial(h.adminSocket)
	post := func(path, body string) bool {
		reply, err := conn.Ask(rig.Post(path, body, "Authorization: Bearer "+h.token))
		rig.Must(t, err)
		return reply.Status == 201
	}
	post("/v1/owners", `{"id": "cust-acme"}`)
	run := func(args ...string) bool { return rig.OutcomeOf(h.Command(args...)).Code == 0 }
	ways := map[string]func(id string, field manage.Field, text string) bool{
		"flag": func(id string, field manage.Field, text string) bool {
			if field.Kind == manage.List {
				field.Name = strings.TrimSuffix(field.Name, "s")
			}
			return run("create", id, "--scheme=sha256", "--"+field.Name+"="+text)
		},
		"API": func(id string, field manage.Field, text string) bool {
			form := map[manage.Kind]string{manage.Text: "%q", manage.List: "[%q]", manage.Object: "%s"}[field.Kind]
			return post("/v1/tokens", fmt.Sprintf(`{"id": %q, %q: `+form+`}`, id, field.Name, text))
		},
		"CSV": func(id string, field manage.Field, text string) bool {
			table := fmt.Sprintf("id,token,%s\n%s,the-key-of-a-customer-%[2]s,\"%s\"\n",
				field.Name, id, strings.ReplaceAll(text, `"`, `""`))
			return run("import", "--from", "csv", h.WriteFile("keys.csv", table))
		},
	}

	type attempt struct{ id, way, field, text, want string }
	var stored []attempt
	for _, field := range manage.TextFields {
		if field.Kind != manage.Bool && spellings[field.Name] == nil { // a Bool is text only in CSV
			t.Errorf("the field %s has no spellings", field.Name)
		}
		for text, want := range spellings[field.Name] {
			for way, store := range ways {
				a := attempt{fmt.Sprint("cust-", len(stored)), way, field.Name, text, want}
				if taken := store(a.id, field, text); taken {
					stored = append(stored, a)
				} else if want != refused {
					t.Errorf("%s: the %s %q is refused", way, field.Name, text)
				}
			}
		}
	}
	var tokens []map[string]json.RawMessage
	rig.Must(t, json.Unmarshal([]byte(h.Must("list", "--json")), &tokens))
	for _, a := range stored {
		i := slices.IndexFunc(tokens, func(t map[string]json.RawMessage) bool { return string(t["id"]) == `"`+a.id+`"` })
		got, err := json.Marshal(tokens[i][a.field])
		if err != nil || string(got) != a.want {
			t.Errorf("%s: the %s %q gives %s, want %s", a.way, a.field, a.text, got, a.want)
		}
	}
}
