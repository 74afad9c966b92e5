// Service is a web service with one route, which needs a token with the scope "deploy".
package main

import (
	"fmt"
	"log"
	"net/http"

	"github.com/tokend/tokend/api/client"
)

func main() {
	tokend := client.New("/run/tokend/tokend.sock")
	http.Handle("POST /deploy", tokend.Require("deploy")(http.HandlerFunc(deploy)))
	log.Fatal(http.ListenAndServe("127.0.0.1:3000", nil))
}

func deploy(w http.ResponseWriter, r *http.Request) {
	token, _ := client.FromContext(r.Context())
	fmt.Fprintln(w, "deploying for", token.ID)
}
