//go:build integration

package fleet

import (
	"net"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/etcdrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// startProxy returns an address that leads to target. While cut reports true for
// a connection, given the first bytes that its client sent, nothing passes in
// either direction. What was held back arrives later, as after a real partition.
func startProxy(t *testing.T, target string, cut func(greeting []byte) bool) string {
	l, err := etcdrig.Listen()
	rig.Must(t, err)
	t.Cleanup(func() { l.Close() })
	ctx := t.Context()
	forward := func(from, to net.Conn, greeting, first []byte) {
		defer to.Close()
		buffer := make([]byte, 32<<10)
		for data := first; ; {
			for cut(greeting) && ctx.Err() == nil {
				time.Sleep(20 * time.Millisecond)
			}
			if _, err := to.Write(data); err != nil {
				return
			}
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			data = buffer[:n]
		}
	}
	go func() {
		for {
			client, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer client.Close()
				greeting := make([]byte, 4<<10)
				n, _ := client.Read(greeting) // an error comes again in forward
				server, err := net.Dial("tcp", target)
				if err != nil {
					return
				}
				go forward(client, server, greeting[:n], greeting[:n])
				forward(server, client, greeting[:n], nil)
			}()
		}
	}()
	return l.Addr().String()
}
