package admin_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func Example() {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	dir, err := os.MkdirTemp("", "tokend")
	check(err)
	defer os.RemoveAll(dir)
	file, socket := filepath.Join(dir, "token.shadow"), filepath.Join(dir, "admin.sock")
	issuer, err := manage.New(manage.File(file)).Create(ctx, manage.CreateOptions{ID: "shop", Fields: manage.Fields{IssuePrefix: new("cust-")}})
	check(err)

	store, err := shadow.Open(file, shadow.Options{})
	check(err)
	defer store.Close()
	server, err := admin.Listen(store, manage.File(file), admin.Config{Socket: socket})
	check(err)
	served := make(chan error)
	go func() { served <- server.Serve(ctx) }()

	key, err := client.NewAdmin(client.New(socket), string(issuer.Secret)).Create(ctx, "cust-ada", client.TokenFields{})
	check(err)
	fmt.Println(key.ID, key.State)
	stop()
	check(<-served)
	// Output: cust-ada active
}
