package api

import (
	"context"
	"time"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/verifycache"
)

// So many "busy" answers go out at once; each further one waits for busyPause.
const (
	undelayedBusyPerSecond = 1000
	undelayedBusyBurst     = 5000
	busyPause              = 100 * time.Millisecond
)

// A call is a request and its reply, in either protocol. It has a batch while it
// is on the event loop, where it must not wait, and otherwise a context.
type call struct {
	*transport.Request
	reply *transport.Reply
	batch *batch
	ctx   context.Context // ends when the client hangs up
}

// A handler is a Server as the transport sees it.
type handler struct{ *Server }

func (h handler) NewBatch() transport.Batch {
	return &batch{server: h.Server, queries: make(optionsCache), envoyScopes: make(optionsCache)}
}

func (h handler) Serve(ctx context.Context, request *transport.Request, reply *transport.Reply) {
	h.route(call{Request: request, reply: reply, ctx: ctx})
}

func (h handler) Reject(request *transport.Request, reply *transport.Reply, status int, cause string) {
	h.reject(call{Request: request, reply: reply}, status, cause)
}

func (h handler) Dropped(from transport.Peer, cause string) {
	h.refusals.Dropped(from, cause)
}

// A batch answers the requests that share one stat of the store. One goroutine
// uses it at a time.
type batch struct {
	server   *Server
	verdicts verifycache.Batch
	begun    bool // verdicts is newer than every request that has been read

	queries, envoyScopes optionsCache
}

func (b *batch) TryBegin() bool {
	b.verdicts, b.begun = b.server.verifier.TryBatch()
	return b.begun
}

func (b *batch) Begin(ctx context.Context) { b.verdicts, b.begun = b.server.verifier.Batch(ctx), true }

func (b *batch) TryServe(request *transport.Request, reply *transport.Reply) bool {
	return b.server.route(call{Request: request, reply: reply, batch: b})
}

// check verifies a credential and records the result. Every protocol goes through
// it. It reports false, and records nothing, if a call on the loop would have to
// wait or if the client has hung up. cause tells the log why request has no secret.
func (s *Server) check(c call, request verifycache.Request, cause string) (verdict verifycache.Verdict, ok bool) {
	if c.batch == nil {
		verdict = s.verifier.Check(c.ctx, request)
		ok = verdict.Accepted() || c.ctx.Err() == nil
	} else if c.batch.begun {
		verdict, ok = c.batch.verdicts.TryCheck(request)
	}
	if !ok {
		return verdict, false
	}
	s.metrics.count(verdict.Reason)
	if !verdict.Accepted() {
		s.logRefused(peer{c.Peer, request.Address}, verdict, cause)
		c.reply.Delay = s.busyDelay(verdict.Reason)
	} else if s.lastUse != nil {
		s.lastUse.Touch(verdict.Entry.ID(), verdict.Key)
	}
	return verdict, true
}

// busyDelay slows a flood of callers who retry at once when they are told "busy".
// That answer costs them nothing, so they would take the cores from cache hits.
// The wait comes before the reply, not after: a proxy would send another client's
// request down a connection that looks free.
func (s *Server) busyDelay(reason verifycache.Reason) time.Duration {
	if reason == verifycache.Busy && !s.undelayedBusy.Allow() {
		return busyPause
	}
	return 0
}
