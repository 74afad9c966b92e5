package manage_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/tokend/tokend/shadow/manage"
)

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	ctx := context.Background()
	tokens := manage.New(manage.File(filepath.Join(dir, "token.shadow")))

	created, err := tokens.Create(ctx, manage.CreateOptions{
		ID:     "ci",
		Fields: manage.Fields{Scopes: &[]string{"deploy"}, Expires: new(time.Now().AddDate(0, 3, 0))},
	})
	if created.Stored { // hand the token over even if there is an error: it is kept nowhere else
		fmt.Printf("%s: %.4s…\n", created.Entry.ID(), created.Secret)
	}
	if err != nil {
		log.Fatal(err)
	}

	_, err = tokens.Create(ctx, manage.CreateOptions{ID: "ci"})
	fmt.Println("exists:", errors.Is(err, manage.ErrExists))

	// The token has leaked, and its finder does not know its id.
	deleted, err := tokens.Delete(ctx, manage.Selection{Secret: created.Secret})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("deleted:", deleted.Changed)
	// Output:
	// ci: tkd_…
	// exists: true
	// deleted: [ci]
}
