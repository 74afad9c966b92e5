package main

import (
	"context"
	"crypto/tls"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

// runTLS is run with a goroutine for each connection, which crypto/tls needs.
func (l load) runTLS(ctx context.Context) (replies int, err error) {
	var (
		callers errgroup.Group
		mu      sync.Mutex // guards replies and l.observe
	)
	for i := range l.connections {
		request, buf := l.request(nil, i), make([]byte, 4096)
		callers.Go(func() error {
			c, err := tls.Dial("tcp", l.socket, l.tls)
			if err != nil {
				return err
			}
			defer c.Close()
			defer context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Now().Add(drainPatience)) })()
			for first := true; first || ctx.Err() == nil; first = false {
				sent := time.Now()
				if _, err := c.Write(request); err != nil {
					return err
				}
				for size, whole := 0, false; !whole; {
					n, err := c.Read(buf[size:])
					if size += n; err == nil {
						whole, err = l.check(buf[:size])
					}
					if err != nil {
						return err
					}
				}
				mu.Lock()
				if replies++; l.observe != nil {
					l.observe(time.Since(sent))
				}
				mu.Unlock()
			}
			return nil
		})
	}
	err = callers.Wait()
	return replies, err
}
