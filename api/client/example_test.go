package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/api/internal/rig"
)

func ExampleClient_Verify() {
	socket, token, stop := scratchDaemon()
	defer stop()

	tokend := client.New(socket)
	defer tokend.Close()
	for _, scope := range []string{"deploy", "admin"} {
		identity, err := tokend.Verify(context.Background(), "", token, scope)
		if refusal, ok := errors.AsType[*client.RefusedError](err); ok {
			fmt.Println("refused:", refusal.Reason)
		} else if err != nil {
			fmt.Println("could not check:", err)
		} else {
			fmt.Println("accepted:", identity.ID, identity.Scopes)
		}
	}
	// Output:
	// accepted: ci [deploy]
	// refused: scope
}

func ExampleClient_Require() {
	socket, token, stop := scratchDaemon()
	defer stop()

	tokend := client.New(socket)
	defer tokend.Close()
	handler := tokend.Require("deploy")(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		identity, _ := client.FromContext(r.Context())
		fmt.Fprintln(w, "deploying for", identity.ID)
	}))

	for _, secret := range []string{token, "a guess"} {
		r, w := httptest.NewRequest("POST", "/deploy", nil), httptest.NewRecorder()
		r.Header.Set("Authorization", "Bearer "+secret)
		handler.ServeHTTP(w, r)
		fmt.Print(w.Code, " ", w.Body)
	}
	// Output:
	// 200 deploying for ci
	// 401 Unauthorized
}

// scratchDaemon builds and runs tokend with one token, "ci", whose scope is "deploy".
func scratchDaemon() (socket, token string, stop func()) {
	dir := must(os.MkdirTemp("", "tokend"))
	site := rig.NewSite(must(rig.Build(dir)), dir)
	token = must(site.Run("", "create", "ci", "--scope", "deploy"))
	daemon := must(site.Serve())
	return site.Socket, token, func() {
		if err := errors.Join(daemon.Stop(), os.RemoveAll(dir)); err != nil {
			log.Panic(err)
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
