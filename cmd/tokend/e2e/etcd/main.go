// Command etcd is the etcd server that the fleet's tests, its benchmark and
// "make run-fleet" run. Distributions ship 3.4, which is too old for a lease.
// It is a module of its own so that tokend does not depend on the server.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() {
	etcdmain.Main(os.Args)
}
