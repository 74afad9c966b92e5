package api_test

import (
	"strings"
	"testing"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestVerifyBodies(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci", "a", "b")
	d.serve(api.Config{})
	post := func(body string) string { return rig.Post("/v1/verify", strings.ReplaceAll(body, "TOKEN", token)) }

	for body, status := range map[string]int{
		`{"secret":"TOKEN"}`: 200, "\r\n {\"scopes\": [\"b\", \"a\"], \"id\": \"\\u0063i\", \"secret\": \"TOKEN\"}\n": 200,
		`{"secret": "TOKEN", "id": null, "scopes": null}`: 200, `{"secret": "TOKEN", "scopes": ["a", "c"]}`: 403,
		`{"secret": ""}`: 401, `{"secret": "ci:TOKEN"}`: 401, `{"secret": "TOKEN\u0000"}`: 401,
	} {
		d.Expect(status, post(body))
	}
	for body, cause := range map[string]string{
		``: "not valid JSON", `{"secret": "TOKEN"`: "not valid JSON", `secret=TOKEN`: "not valid JSON",
		`{"secret": "TOKEN"} {}`: "not valid JSON", "{\"secret\": \"\xff\"}": "UTF-8",
		`["TOKEN"]`: "must be a JSON object", `"TOKEN"`: "must be a JSON object",
		`{}`: `"secret" is missing`, `null`: `"secret" is missing`, `{"id": "ci"}`: `"secret" is missing`,
		`{"secret": null}`: `"secret" is missing`,
		`{"secret": 1}`:    `"secret": a value has the wrong type`, `{"secret": "TOKEN", "id": []}`: `"id": a value has the wrong type`,
		`{"secret": "TOKEN", "scope": "c"}`: `unknown field "scope"`, `{"secret": "TOKEN", "Scopes": ["c"]}`: `unknown field "Scopes"`,
		`{"secret": "TOKEN", "scopes": "c"}`: "wrong type", `{"secret": "TOKEN", "scopes": [1]}`: "wrong type",
		`{"secret": "TOKEN", "scopes": [""]}`: "empty", `{"secret": "TOKEN", "scopes": [null]}`: "empty",
		`{"secret": "TOKEN", "scopes": ["a,b"]}`:             `"scopes"`,
		`{"secret": "TOKEN", "scopes": ["c"], "scopes": []}`: "twice",
		`{"scopes": ` + strings.Repeat("[", 60_000):          "not valid JSON",
	} {
		d.ExpectProblem(400, cause, post(body))
	}
	body := `{"secret": "` + token + `"}`
	d.ExpectProblem(400, "takes no query", rig.Post("/v1/verify?scope=c", body))
	d.Expect(401, rig.Post("/v1/verify", `{"secret": "wrong"}`, bearer(token)))
	d.Expect(200, rig.Post("/v1/verify", body, "Content-Type: multipart/form-data; boundary=x"))
	if allow := d.Expect(405, request("GET /v1/verify")).Header.Get("Allow"); allow != "POST" {
		t.Errorf("Allow is %q", allow)
	}
}
