package client_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/tokend/tokend/api/admin"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

func ExampleAdmin() {
	socket, issuerToken, stop := scratchAdmin()
	defer stop()

	ctx := context.Background()
	tokens := client.NewAdmin(client.New(socket), issuerToken)
	key, err := tokens.Create(ctx, "cust-ada/laptop", client.TokenFields{Scopes: []string{"read"}, Rate: new("100/m")})
	fmt.Println(key.ID, key.Scopes, key.Rate, key.Secret[:4], err)

	_, err = tokens.Create(ctx, "cust-ada/root", client.TokenFields{Scopes: []string{"admin"}})
	fmt.Println(err)

	fmt.Println(tokens.Delete(ctx, key.ID))
	// Output:
	// cust-ada/laptop [read] 100/m tkd_ <nil>
	// the management API answered 403: not allowed: this issuer can give only the scopes ["read"]
	// <nil>
}

// scratchAdmin serves the management API for a store with one issuer, of the
// prefix "cust-" and the scope "read".
func scratchAdmin() (socket, issuerToken string, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	dir := must(os.MkdirTemp("", "tokend"))
	file, socket := filepath.Join(dir, "token.shadow"), filepath.Join(dir, "admin.sock")
	issuer := must(manage.New(manage.File(file)).Create(ctx, manage.CreateOptions{
		ID: "shop", Fields: manage.Fields{IssuePrefix: new("cust-"), IssueScopes: &[]string{"read"}},
	}))
	store := must(shadow.Open(file, shadow.Options{}))
	server := must(admin.Listen(store, manage.File(file), admin.Config{Socket: socket}))
	served := make(chan error)
	go func() { served <- server.Serve(ctx) }()
	return socket, string(issuer.Secret), func() {
		cancel()
		<-served
		store.Close()
		os.RemoveAll(dir)
	}
}
