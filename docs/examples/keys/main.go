// Keys is a web application with a "Create API key" button, and an API that the
// keys open. docs/issuing.md explains it.
package main

import (
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"html/template"
	"log"
	"net/http"
	"net/url"
	"os"
	"strings"

	"github.com/tokend/tokend/api/client"
)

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

	k := keys{client.NewAdmin(client.New(*adminSocket), string(token))}
	http.Handle("GET /keys", signedIn(k.list))
	http.Handle("POST /keys", signedIn(k.create))
	http.Handle("POST /keys/revoke", signedIn(k.revoke))
	http.Handle("GET /api/orders", client.New(*socket).Require("read")(http.HandlerFunc(orders)))
	log.Fatal(http.ListenAndServe(*listen, http.NewCrossOriginProtection().Handler(http.DefaultServeMux)))
}

// signedIn stands for your own sign-in. It trusts a header, which is safe only
// behind a proxy that sets it on every request.
//
// It gives the handler the prefix of that user's ids. A name is escaped, so it
// holds no slash, and no user's prefix is the start of another's.
func signedIn(handler func(w http.ResponseWriter, r *http.Request, prefix string) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		user := r.Header.Get("X-Forwarded-User")
		if user == "" {
			http.Error(w, "Please sign in.", http.StatusUnauthorized)
			return
		}
		w.Header().Set("Cache-Control", "no-store")
		err := handler(w, r, "cust-"+url.QueryEscape(user)+"/")
		if refusal, ok := errors.AsType[*client.AdminError](err); ok && (refusal.Status == 400 || refusal.Status == 404) {
			http.Error(w, refusal.Message, refusal.Status)
		} else if err != nil {
			log.Print(err)
			http.Error(w, "That may not have worked. Check your keys, and try again.", http.StatusServiceUnavailable)
		}
	}
}

type keys struct{ admin *client.Admin }

func (k keys) create(w http.ResponseWriter, r *http.Request, prefix string) error {
	key, err := k.admin.Create(r.Context(), prefix+rand.Text()[:12], client.TokenFields{
		Scopes:  []string{"read"},
		Comment: new(r.FormValue("name")),
		Rate:    new("100/m"),
	})
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "Copy your key now. It will not be shown again.\n\n%s\n", key.Secret)
	return err
}

var page = template.Must(template.New("keys").Parse(`<!doctype html>
<title>API keys</title>
{{range .}}<form method="post" action="/keys/revoke">
  {{.Comment}}, last used: {{or .LastUsed "not seen"}} <button name="id" value="{{.ID}}">Revoke</button>
</form>
{{end}}<form method="post" action="/keys">
  <input name="name" placeholder="Name" required> <button>Create API key</button>
</form>
`))

func (k keys) list(w http.ResponseWriter, r *http.Request, prefix string) error {
	var tokens []client.Token
	for token, err := range k.admin.List(r.Context(), prefix) {
		if err != nil {
			return err
		}
		tokens = append(tokens, token)
	}
	return page.Execute(w, tokens)
}

func (k keys) revoke(w http.ResponseWriter, r *http.Request, prefix string) error {
	// The issuer reaches every user's keys. Keeping users apart is this program's job.
	if !strings.HasPrefix(r.FormValue("id"), prefix) {
		http.NotFound(w, r)
		return nil
	}
	if err := k.admin.Delete(r.Context(), r.FormValue("id")); err != nil {
		return err
	}
	http.Redirect(w, r, "/keys", http.StatusSeeOther)
	return nil
}

func orders(w http.ResponseWriter, r *http.Request) {
	token, _ := client.FromContext(r.Context())
	owner, _, _ := strings.Cut(token.ID, "/")
	fmt.Fprintln(w, "the orders of", owner)
}
