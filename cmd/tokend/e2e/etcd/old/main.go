// Command old is etcd 3.6.8, which can give stale reads and tells its version to
// root alone. The fleet's tests check that it gets no lease. Its other
// dependencies are those of ../go.mod, so that Go compiles them only once.
package main

import (
	"os"

	"go.etcd.io/etcd/server/v3/etcdmain"
)

func main() {
	etcdmain.Main(os.Args)
}
