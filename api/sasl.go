package api

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/tokend/tokend/api/internal/saslauthd"
	"github.com/tokend/tokend/verifycache"
)

// serveSaslauthd answers on listener until ctx is done, then waits for the connections that it took.
func (s *Server) serveSaslauthd(ctx context.Context, listener net.Listener) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	var answering sync.WaitGroup
	defer answering.Wait()
	room := semaphore.NewWeighted(maxConnections)
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return nil
		} else if err != nil {
			return err
		}
		if !room.TryAcquire(1) {
			s.refusals.dropped(peer{conn: conn}, "too many connections")
			replySaslauthd(conn, verifycache.Busy)
			conn.Close()
			continue
		}
		answering.Go(func() {
			defer room.Release(1)
			defer conn.Close()
			s.answerSaslauthd(conn)
		})
	}
}

func (s *Server) answerSaslauthd(conn net.Conn) {
	if conn.SetReadDeadline(time.Now().Add(ioTimeout)) != nil {
		return
	}
	request, err := saslauthd.ReadRequest(conn)
	if err != nil {
		if !errors.Is(err, io.EOF) {
			s.refusals.dropped(peer{conn: conn}, "saslauthd: "+err.Error())
		}
		return
	}
	// The service is always required as a scope. One that is empty or no valid
	// scope is held by no token.
	verdict := s.judge(peer{conn: conn}, string(request.ID()), request.Password, []string{string(request.Service)})
	replySaslauthd(conn, verdict.Reason)
}

// replySaslauthd needs no deadline: the one short reply always fits the socket's buffer.
func replySaslauthd(conn net.Conn, reason verifycache.Reason) {
	refusal := cmp.Or(string(reason), string(verifycache.Unavailable)) // an empty one would mean OK
	if reason == verifycache.Accepted {
		refusal = ""
	}
	_ = saslauthd.WriteReply(conn, refusal) // a client that has left needs no answer
}
