package verifycache_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// A program can check tokens itself, with no daemon. It only needs to read the
// file, and follows every edit that the tokend command or anything else makes.
func Example() {
	path, token := scratchStore()
	defer os.RemoveAll(filepath.Dir(path))

	store, err := shadow.Open(path, shadow.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	verifier := verifycache.New(store, verifycache.Options{})

	ctx := context.Background()
	for _, scope := range []string{"deploy", "deploy", "admin"} {
		fmt.Println(scope+":", verifier.Verify(ctx, "", token, scope).Reason)
	}
	if err := shadow.Edit(ctx, path, func(d *shadow.Draft) error { return d.Delete("ci") }); err != nil {
		log.Fatal(err)
	}
	fmt.Println("once deleted:", verifier.Verify(ctx, "", token, "deploy").Reason)
	fmt.Println("hashes:", verifier.Stats().Hashes)
	// Output:
	// deploy: accepted
	// deploy: accepted
	// admin: scope
	// once deleted: invalid
	// hashes: 1
}

// A handler keeps "wrong" apart from "could not check", so that a client with a
// good token knows to try again.
func ExampleVerifier_Verify() {
	path, token := scratchStore()
	defer os.RemoveAll(filepath.Dir(path))
	store, _ := shadow.Open(path, shadow.Options{})
	defer store.Close()
	verifier := verifycache.New(store, verifycache.Options{})

	handler := func(w http.ResponseWriter, r *http.Request) {
		secret := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		switch verdict := verifier.Verify(r.Context(), "", []byte(secret), "deploy"); verdict.Reason {
		case verifycache.Accepted:
			fmt.Fprint(w, "hello, ", verdict.Entry.ID())
		case verifycache.Busy, verifycache.Unavailable, verifycache.RateLimited:
			http.Error(w, "try again", http.StatusServiceUnavailable)
		case verifycache.LacksScope, verifycache.WrongAddress:
			http.Error(w, "not allowed", http.StatusForbidden)
		default:
			w.Header().Set("WWW-Authenticate", "Bearer")
			http.Error(w, "bad token", http.StatusUnauthorized)
		}
	}

	for _, secret := range []string{string(token), "a guess"} {
		request, reply := httptest.NewRequest("GET", "/", nil), httptest.NewRecorder()
		request.Header.Set("Authorization", "Bearer "+secret)
		handler(reply, request)
		fmt.Println(reply.Code, reply.Body)
	}
	// Output:
	// 200 hello, ci
	// 401 bad token
}

// A server that has read several requests checks them all with one stat of the
// file, and leaves to other goroutines only those that need a slow hash.
func ExampleBatch() {
	path, token := scratchStore()
	defer os.RemoveAll(filepath.Dir(path))
	store, _ := shadow.Open(path, shadow.Options{})
	defer store.Close()
	verifier := verifycache.New(store, verifycache.Options{})

	requests := []verifycache.Request{{Secret: token}, {Secret: token}, {Secret: token, Scopes: []string{"admin"}}}
	ctx := context.Background()
	batch := verifier.Batch(ctx) // only after the requests have been read
	for _, request := range requests {
		if verdict, done := batch.TryCheck(request); done {
			fmt.Println("at once:", verdict.Reason)
		} else {
			fmt.Println("after a hash:", batch.Check(ctx, request).Reason)
		}
	}
	// Output:
	// after a hash: accepted
	// at once: accepted
	// at once: scope
}

// scratchStore does what `tokend create ci --scope deploy` would, in a temporary directory.
func scratchStore() (path string, token []byte) {
	dir, err := os.MkdirTemp("", "verifycache")
	if err != nil {
		log.Fatal(err)
	}
	path, token = filepath.Join(dir, "token.shadow"), shadow.GenerateToken()
	credential, err := shadow.NewCredential(token, shadow.DefaultCost())
	if err != nil {
		log.Fatal(err)
	}
	err = shadow.NewEditor(path).EditOrCreate(context.Background(), func(d *shadow.Draft) error {
		_, err := d.Put(shadow.Token{ID: "ci", Current: credential, Scopes: []string{"deploy"}})
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	return path, token
}
