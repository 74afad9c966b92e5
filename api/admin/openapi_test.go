package admin_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"

	"github.com/tokend/tokend/lockfile"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// TestOpenAPI gets every response that openapi.yaml lists from a real server, and
// checks each against the document.
func TestOpenAPI(t *testing.T) {
	t.Parallel() // the 408s wait for the read timeout
	f, doc := newFixture(t), loadDocument(t)
	const (
		create, list        = "POST /v1/tokens", "GET /v1/tokens"
		get, update, remove = "GET /v1/tokens/{id}", "PATCH /v1/tokens/{id}", "DELETE /v1/tokens/{id}"
		report              = "GET /v1/usage"
		rotate              = "POST /v1/tokens/{id}/rotate"

		createOwner, listOwners            = "POST /v1/owners", "GET /v1/owners"
		getOwner, updateOwner, removeOwner = "GET /v1/owners/{id}", "PATCH /v1/owners/{id}", "DELETE /v1/owners/{id}"
	)
	line := strings.NewReplacer("tokens/{id}", "tokens/cust-1", "owners/{id}", "owners/cust-acme").Replace
	want := func(status int, operation, token, body string) {
		t.Helper()
		doc.check(status, operation, f.exchange(request(token, line(operation), body)))
		if status < 300 && body != "" {
			doc.checkBody(operation, body)
		}
	}
	withBody := []string{create, update, rotate, createOwner, updateOwner}
	for _, operation := range withBody {
		conn := f.send(strings.TrimSuffix(request(f.token, line(operation), "{}"), "}"))
		defer func() { doc.check(408, operation, f.receive(conn)) }()
		want(413, operation, f.token, strings.Repeat(" ", 65<<10))
	}
	t.Cleanup(doc.checkAllSeen)

	f.change(issuerID, func(t *shadow.Token) { t.Rate = shadow.Rate{Requests: 1000, Per: time.Second} })
	for _, operation := range []string{get, update, rotate, remove, getOwner, updateOwner, removeOwner} {
		want(404, operation, f.token, "")
	}
	const limits = `"expires": "90d", "comment": "a", "meta": {"a": 1}, "rate": "9/s", "quota": "9/d", "cidrs": ["::1"]`
	const fields = `"scopes": ["read"], "owner": "cust-acme", ` + limits
	want(201, createOwner, f.token, `{"id": "cust-acme", `+limits+`}`)
	want(409, createOwner, f.token, `{"id": "cust-acme"}`)
	want(200, updateOwner, f.token, `{"quota": null, "disabled": true}`)
	want(200, getOwner, f.token, "")
	want(200, listOwners, f.token, "")
	want(201, create, f.token, `{"id": "cust-1", `+fields+`}`)
	keyed := func(status int, operation, body string) {
		doc.check(status, operation, f.exchange(request(f.token, line(operation), body, "Idempotency-Key: a")))
	}
	keyed(201, create, `{"id": "cust-2"}`)
	f.want(204, "DELETE /v1/tokens/cust-2", "")
	keyed(404, create, `{"id": "cust-2"}`)
	for _, operation := range []string{create, createOwner} {
		keyed(422, operation, `{"id": "cust-3"}`)
	}
	keyed(422, rotate, "")
	want(409, create, f.token, `{"id": "cust-1"}`)
	for range 4 {
		want(200, rotate, f.token, `{"grace": "1h", "expires": "1d"}`)
	}
	want(409, rotate, f.token, `{"grace": "1h"}`)
	want(200, update, f.token, `{"scopes": null, "expires": null, "comment": null, "meta": null, "rate": null, "cidrs": null, "disabled": true}`)
	want(200, update, f.token, `{`+fields+`}`)
	want(200, get, f.token, "")
	want(200, list, f.token, "")
	f.countUses(func(*shadow.Entry) {})
	want(200, report, f.token, "")
	want(204, remove, f.token, "")
	want(204, removeOwner, f.token, "")

	edits := []string{create, update, rotate, remove, createOwner, updateOwner, removeOwner}
	bodies := map[string]string{create: `{"id": "cust-1"}`, createOwner: `{"id": "cust-acme"}`}
	for status, err := range map[int]error{202: &manage.UnconfirmedError{Hosts: []string{"web-2"}}, 503: lockfile.ErrNotSynced} {
		f.backend.failAfter(err)
		for _, operation := range edits {
			want(status, operation, f.token, bodies[operation])
		}
	}

	all := append(edits, list, get, listOwners, getOwner, report)
	ordinary := f.add(shadow.Token{ID: "ordinary"})
	spent := f.add(shadow.Token{ID: "spent", Issues: shopIssuer(), Rate: shadow.Rate{Requests: 1, Per: 24 * time.Hour}})
	want(200, list, spent, "")
	for _, operation := range all {
		want(400, operation, f.token, "{")
		want(401, operation, "wrong", "")
		want(403, operation, ordinary, "")
		want(429, operation, spent, "")
	}
	f.backend.hook(func(context.Context, func() error) error { return errors.New("no space left on device") })
	want(503, create, f.token, "")
	must(t, os.WriteFile(f.file, []byte("{"), 0o600))
	for _, operation := range all {
		want(503, operation, f.token, "")
	}
}

// A document is openapi.yaml, with the responses that have not been seen yet.
type document struct {
	t      *testing.T
	routes map[string]*routers.Route // by "METHOD PATH"
	unseen map[string]bool           // by "METHOD PATH STATUS"
}

func loadDocument(t *testing.T) *document {
	spec, err := openapi3.NewLoader().LoadFromFile("openapi.yaml")
	must(t, err)
	must(t, spec.Validate(t.Context()))
	// The document leaves room for later fields. Today's must all be in it.
	for _, schema := range spec.Components.Schemas {
		if len(schema.Value.Properties) > 0 {
			schema.Value.WithoutAdditionalProperties()
		}
	}
	d := &document{t, map[string]*routers.Route{}, map[string]bool{}}
	for path, item := range spec.Paths.Map() {
		for method, operation := range item.Operations() {
			d.routes[method+" "+path] = &routers.Route{Spec: spec, Path: path, PathItem: item, Method: method, Operation: operation}
			for status := range operation.Responses.Map() {
				d.unseen[method+" "+path+" "+status] = true
			}
		}
	}
	return d
}

func (d *document) check(status int, operation string, r response) {
	d.t.Helper()
	route := d.routes[operation]
	err := openapi3filter.ValidateResponse(context.Background(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: &openapi3filter.RequestValidationInput{Request: &http.Request{Method: route.Method}, Route: route},
		Status:                 r.status,
		Header:                 r.header,
		Body:                   io.NopCloser(strings.NewReader(r.body)),
		Options:                &openapi3filter.Options{IncludeResponseStatus: true},
	})
	if err != nil || r.status != status {
		d.t.Fatalf("%s: got %d %s, want %d: %v", operation, r.status, r.body, status, err)
	}
	expected := []string{"Connection", "Content-Length", "Content-Type", "Date"}
	for name := range route.Operation.Responses.Status(status).Value.Headers {
		expected = append(expected, http.CanonicalHeaderKey(name))
	}
	for name := range r.header {
		if !slices.Contains(expected, name) {
			d.t.Errorf("%s: %d has the undocumented header %s", operation, status, name)
		}
	}
	delete(d.unseen, fmt.Sprint(operation, " ", status))
}

// checkBody wants the document to allow a body that the server has accepted.
func (d *document) checkBody(operation, body string) {
	d.t.Helper()
	r, err := http.NewRequest("POST", "/", strings.NewReader(body))
	must(d.t, err)
	r.Header.Set("Content-Type", "application/json")
	input := &openapi3filter.RequestValidationInput{Request: r}
	must(d.t, openapi3filter.ValidateRequestBody(d.t.Context(), input, d.routes[operation].Operation.RequestBody.Value))
}

func (d *document) checkAllSeen() {
	for response := range d.unseen {
		d.t.Errorf("%s is documented, but no request got it", response)
	}
}
