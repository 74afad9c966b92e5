package fleet_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/fleet"
	"github.com/tokend/tokend/shadow/manage"
)

// A program that edits through Open works on a host in a fleet, and on one like
// this that is in none.
func ExampleOpen() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	backend := fleet.Open(filepath.Join(dir, "token.shadow"), fleet.Options{})
	defer backend.Close()

	err = backend.Edit(context.Background(), manage.EditOptions{Create: true}, func(d *shadow.Draft) error {
		if !d.Has("leaked") {
			return nil
		}
		return d.Delete("leaked")
	})
	if unconfirmed, ok := errors.AsType[*manage.UnconfirmedError](err); ok {
		fmt.Println("it may still be accepted on", unconfirmed.Hosts)
	} else if err == nil {
		fmt.Println("no host accepts it")
	}
	// Output: no host accepts it
}
