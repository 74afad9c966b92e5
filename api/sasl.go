package api

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/tokend/tokend/api/internal/saslauthd"
	"github.com/tokend/tokend/verifycache"
)

// serveSaslauthd answers at a gate until ctx is done, then waits for the connections that it took.
func (s *Server) serveSaslauthd(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	var answering sync.WaitGroup
	defer answering.Wait()
	defer listener.Close()
	for {
		c, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			return err
		}
		answering.Go(func() {
			defer c.Close()
			s.answerSaslauthd(c.(*conn))
		})
	}
}

func (s *Server) answerSaslauthd(c *conn) {
	if c.SetReadDeadline(time.Now().Add(ioTimeout)) != nil {
		return
	}
	from := peer{socket: c.socket}
	request, err := saslauthd.ReadRequest(c.socket)
	if err != nil {
		if !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) { // the gate logs those that it closes
			s.refusals.dropped(from, "saslauthd: "+err.Error())
		}
		return
	}
	c.answer()
	// The service is always required as a scope. One that is empty or no valid
	// scope is held by no token.
	verdict := s.judge(from, string(request.ID()), request.Password, []string{string(request.Service)})
	// The one short reply always fits the socket's buffer, and a client that has left needs none.
	_, _ = c.socket.Write(saslauthdReply(verdict.Reason))
}

func saslauthdReply(reason verifycache.Reason) []byte {
	refusal := cmp.Or(string(reason), string(verifycache.Unavailable)) // an empty one would mean OK
	if reason == verifycache.Accepted {
		refusal = ""
	}
	var reply bytes.Buffer
	_ = saslauthd.WriteReply(&reply, refusal) // a Buffer takes all
	return reply.Bytes()
}
