package shadow_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A mistyped field locks its entry, and no other.
func ExampleParse() {
	snapshot, err := shadow.Parse([]byte(`{"version": 1, "tokens": {
		"mirror": {"hash": "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=", "disabeld": true},
		"backup": {"hash": "{SHA}W6ph5Mm5Pz8GgiULbPgzG37mj9g=", "scopes": ["read"]}
	}}`))
	if err != nil {
		log.Fatal(err)
	}
	for entry := range snapshot.All() {
		if fault := entry.Fault(time.Now()); fault != nil {
			fmt.Println(entry.ID(), "is locked:", fault)
		} else {
			fmt.Println(entry.ID(), "may", entry.Scopes())
		}
	}
	// Output:
	// backup may read
	// mirror is locked: "disabeld": unknown field
}

// A store sees an edit as soon as it is made.
func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	ctx, path := context.Background(), filepath.Join(dir, "token.shadow")

	store, err := shadow.Open(path, shadow.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()

	// Hash first, to keep the flock short.
	secret := shadow.GenerateToken()
	credential, err := shadow.NewCredential(secret, shadow.DefaultCost())
	if err != nil {
		log.Fatal(err)
	}
	if _, err := shadow.Init(ctx, path); err != nil {
		log.Fatal(err)
	}
	err = shadow.Edit(ctx, path, func(draft *shadow.Draft) error {
		_, err := draft.Put(shadow.Token{ID: "ci", Current: credential, Scopes: []string{"deploy"}})
		return err
	})
	if err != nil {
		log.Fatal(err)
	}

	snapshot, err := store.Snapshot(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ci may", snapshot.ByID("ci").Scopes())
	// Output: ci may deploy
}
