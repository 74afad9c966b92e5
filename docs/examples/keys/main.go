// Keys is a small paid API. It has two plans, a page on which a customer makes keys,
// sees their use and upgrades, and no database of its own. docs/paid-api.md explains it.
package main

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"html/template"
	"log"
	"net/http"
	"net/url"
	"os"

	"github.com/tokend/tokend/api/client"
)

// A plan is the limits of an owner, which hold for all of a customer's keys together.
var (
	free = client.TokenFields{Quota: new("1000/month"), Rate: new("10/s"), Meta: []byte(`{"plan": "free"}`)}
	pro  = client.TokenFields{Quota: new("100000/month"), Rate: new("100/s"), Meta: []byte(`{"plan": "pro"}`)}
)

// maxKeys keeps one customer from using up the issuer's max.
const maxKeys = 10

func main() {
	listen := flag.String("listen", "127.0.0.1:3000", "where to serve")
	socket := flag.String("socket", "/run/tokend/tokend.sock", "the daemon's socket")
	adminSocket := flag.String("admin-socket", "/run/tokend/admin.sock", "the management API's socket")
	tokenFile := flag.String("token-file", "issuer.token", "the file with the issuer's token")
	flag.Parse()
	token, err := os.ReadFile(*tokenFile)
	if err != nil {
		log.Fatal(err)
	}

	s := shop{client.NewAdmin(client.New(*adminSocket), string(token))}
	http.Handle("GET /keys", s.signedIn(s.list))
	http.Handle("POST /keys", s.signedIn(s.create))
	http.Handle("POST /keys/revoke", s.signedIn(s.revoke))
	http.Handle("GET /usage", s.signedIn(s.usage))
	http.Handle("POST /upgrade", s.signedIn(s.upgrade))

	tokend := client.New(*socket)
	costing := func(cost int) func(http.Handler) http.Handler {
		return tokend.RequireWith(client.RequireOptions{Scopes: []string{"read"}, Cost: &cost, Meta: []string{"plan"}})
	}
	http.Handle("GET /api/orders", costing(1)(answer("orders")))
	http.Handle("GET /api/report", costing(250)(answer("report")))
	log.Fatal(http.ListenAndServe(*listen, http.NewCrossOriginProtection().Handler(http.DefaultServeMux)))
}

// answer stands for the API that is sold. The verdict names the customer and the plan.
func answer(what string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		key, _ := client.FromContext(r.Context())
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		fmt.Fprintf(w, "the %s of %s, on the %s plan\n", what, key.Owner, planOf(key.Meta))
	}
}

func planOf(meta json.RawMessage) string {
	fields := struct{ Plan string }{"free"}
	_ = json.Unmarshal(meta, &fields) // without a plan, it stays free
	return fields.Plan
}

type shop struct{ admin *client.Admin }

// signedIn stands for your own sign-in. It trusts a header, which is safe only
// behind a proxy that sets it on every request. A new user gets the free plan.
func (s shop) signedIn(handler func(http.ResponseWriter, *http.Request, client.Owner) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		user := r.Header.Get("X-Forwarded-User")
		if user == "" {
			http.Error(w, "Please sign in.", http.StatusUnauthorized)
			return
		}
		w.Header().Set("Cache-Control", "no-store")
		id := "cust-" + url.QueryEscape(user)
		customer, err := s.admin.GetOwner(r.Context(), id)
		if statusOf(err) == http.StatusNotFound {
			customer, err = s.admin.CreateOwner(r.Context(), id, free)
		}
		if err == nil {
			err = handler(w, r, customer)
		}
		if status := statusOf(err); status == http.StatusBadRequest || status == http.StatusNotFound {
			http.Error(w, err.Error(), status)
		} else if err != nil {
			log.Print(err)
			http.Error(w, "That may not have worked. Please try again.", http.StatusServiceUnavailable)
		}
	}
}

func statusOf(err error) int {
	if refusal, ok := errors.AsType[*client.AdminError](err); ok {
		return refusal.Status
	}
	return 0
}

var pages = template.Must(template.New("").Funcs(template.FuncMap{"plan": planOf, "random": rand.Text}).Parse(`
{{define "keys"}}<!doctype html>
<title>API keys</title>
{{range .}}<form method="post" action="/keys/revoke">
  {{.Comment}}, last used: {{or .LastUsed "not seen"}} <button name="id" value="{{.ID}}">Revoke</button>
</form>
{{end}}<form method="post" action="/keys">
  <input type="hidden" name="request" value="{{random}}">
  <input name="name" placeholder="Name" required> <button>Create API key</button>
</form>
<a href="/usage">Usage</a>
{{end}}

{{define "usage"}}<!doctype html>
<title>Usage in {{.Month}}</title>
{{with .Customer}}<p>The {{plan .Meta}} plan allows {{.Quota}}.{{with .QuotaSpent}} You have spent {{.}}.{{end}}
{{if ne (plan .Meta) "pro"}}<form method="post" action="/upgrade"><button>Upgrade</button></form>{{end}}{{end}}
<table>
  <tr><th>Key<th>Requests<th>Cost<th>Refused
{{range .Rows}}  <tr><td>{{.ID}}<td>{{.Requests}}<td>{{.Cost}}<td>{{.Refused}}
{{end}}</table>
{{end}}`))

func (s shop) keysOf(r *http.Request, customer client.Owner) (keys []client.Token, err error) {
	for key, err := range s.admin.ListOwnedBy(r.Context(), customer.ID) {
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func (s shop) list(w http.ResponseWriter, r *http.Request, customer client.Owner) error {
	keys, err := s.keysOf(r, customer)
	if err != nil {
		return err
	}
	return pages.ExecuteTemplate(w, "keys", keys)
}

func (s shop) create(w http.ResponseWriter, r *http.Request, customer client.Owner) error {
	keys, err := s.keysOf(r, customer)
	if err != nil {
		return err
	}
	if len(keys) >= maxKeys {
		http.Error(w, "Please revoke a key first.", http.StatusConflict)
		return nil
	}
	// If the browser sends this form again, it gets a new secret for the same key.
	admin := s.admin.WithIdempotencyKey(url.QueryEscape(r.FormValue("request")))
	key, err := admin.Create(r.Context(), "", client.TokenFields{
		Owner: &customer.ID, Scopes: []string{"read"}, Comment: new(r.FormValue("name")),
	})
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "Copy your key now. It will not be shown again.\n\n%s\n", key.Secret)
	return err
}

func (s shop) revoke(w http.ResponseWriter, r *http.Request, customer client.Owner) error {
	// The issuer reaches every customer's keys. Keeping customers apart is this program's job.
	key, err := s.admin.Get(r.Context(), r.FormValue("id"))
	if err != nil {
		return err
	}
	if key.Owner != customer.ID {
		http.NotFound(w, r)
		return nil
	}
	if err := s.admin.Delete(r.Context(), key.ID); err != nil {
		return err
	}
	http.Redirect(w, r, "/keys", http.StatusSeeOther)
	return nil
}

func (s shop) usage(w http.ResponseWriter, r *http.Request, customer client.Owner) error {
	usage, err := s.admin.Usage(r.Context(), client.UsageOptions{Owner: customer.ID})
	if err != nil {
		return err
	}
	return pages.ExecuteTemplate(w, "usage", struct {
		client.Usage
		Customer client.Owner
	}{usage, customer})
}

// upgrade is what you would run once the payment has arrived. It holds from the
// next request, and what was spent this month stays spent.
func (s shop) upgrade(w http.ResponseWriter, r *http.Request, customer client.Owner) error {
	if _, err := s.admin.UpdateOwner(r.Context(), customer.ID, pro); err != nil {
		return err
	}
	http.Redirect(w, r, "/usage", http.StatusSeeOther)
	return nil
}
