// Command client prints what the Go client and its middleware make of some
// credentials. It uses only released names, so it builds in either tree.
package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/tokend/tokend/api/client"
)

func main() {
	tokend, token := client.New(os.Args[1]), os.Getenv("TOKEN")
	for _, scopes := range [][]string{nil, {"read"}, {"admin"}} {
		for _, c := range [][2]string{
			{"", token}, {"ci", token}, {"oauth2", token}, {token, "x"},
			{"latin", "caf\xe9"}, {"latin", "caf\xe8"}, {"off", "caf\xe9"},
		} {
			identity, err := tokend.Verify(context.Background(), c[0], c[1], scopes...)
			fmt.Println(identity.ID, identity.Scopes, identity.Expires, err)
		}
		handler := tokend.Require(scopes...)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			identity, _ := client.FromContext(r.Context())
			fmt.Fprintln(w, identity.ID, identity.Scopes, identity.Expires, r.Header)
		}))
		for _, header := range []http.Header{
			{}, {"Authorization": {"Bearer " + token}}, {"X-Api-Key": {"ci:" + token}}, {"Authorization": {"Bearer off:" + token}},
			{"Authorization": {"Basic bGF0aW46Y2Fm6Q=="}}, {"Authorization": {"PBSAPIToken=off:caf%E9"}},
			{"Authorization": {"Bearer " + token}, "X-Api-Key": {"other"}},
		} {
			r, w := httptest.NewRequest("GET", "/", nil), httptest.NewRecorder()
			r.Header = header
			handler.ServeHTTP(w, r)
			fmt.Print(w.Code, " ", w.Body)
		}
	}
	// A secret that is not UTF-8 travels as Basic, where the name could pass for a token.
	_, err := tokend.Verify(context.Background(), token, "\xff")
	fmt.Println(err)
	status, err := tokend.Status(context.Background())
	fmt.Println(status.Tokens, err, tokend.FlushCache(context.Background()))
}
