package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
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

// scratchDaemon serves one token, "ci", whose scope is "deploy".
func scratchDaemon() (socket, token string, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	dir, secret := must(os.MkdirTemp("", "tokend")), shadow.GenerateToken()
	credential := must(shadow.NewCredential(secret, shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1}))
	must(0, shadow.NewEditor(dir+"/token.shadow").EditOrCreate(ctx, func(d *shadow.Draft) error {
		_, err := d.Put(shadow.Token{ID: "ci", Scopes: []string{"deploy"}, Current: credential})
		return err
	}))
	store := must(shadow.Open(dir+"/token.shadow", shadow.Options{}))
	server := must(api.Listen(store, api.Config{Socket: dir + "/tokend.sock"}))
	served := make(chan error)
	go func() { served <- server.Serve(ctx) }()
	return dir + "/tokend.sock", string(secret), func() {
		cancel()
		must(0, errors.Join(<-served, store.Close(), os.RemoveAll(dir)))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return value
}
