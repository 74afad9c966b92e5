package api

import (
	"bytes"
	"context"
	"net/http"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/verifycache"
)

const (
	authPath    = "/v1/auth"
	envoyPrefix = "/v1/envoy/"
	verifyPath  = "/v1/verify"
)

// verifying are the listeners that give verdicts over HTTP.
const verifying = transport.Local | transport.Network

type route struct {
	method string         // empty for any
	roles  transport.Role // the listeners that serve it
	// serve reports false, and has no effect, if a call on the loop would have to wait.
	serve func(*Server, call) bool
}

var routes = map[string]route{
	authPath:            {"", verifying, (*Server).auth},
	envoyPrefix:         {"", verifying, (*Server).envoy},
	verifyPath:          {"POST", verifying, (*Server).verify},
	"/v1/status":        {"GET", transport.Local, offLoop((*Server).status)},
	"/v1/cache/flush":   {"POST", transport.Local, offLoop((*Server).flushCache)},
	"/v1/cache/enable":  {"POST", transport.Local, offLoop((*Server).enableCache)},
	"/v1/cache/disable": {"POST", transport.Local, offLoop((*Server).disableCache)},
	"/v1/reload":        {"POST", transport.Local, offLoop((*Server).reload)},
	"/healthz":          {"GET", verifying | transport.Metrics, (*Server).healthz},
	"/readyz":           {"GET", verifying | transport.Metrics, offLoop((*Server).readyz)},
	"/metrics":          {"GET", transport.Local | transport.Metrics, offLoop((*Server).serveMetrics)},
}

func readsBody(path []byte) bool { return string(path) == verifyPath }

// offLoop marks a route that may always wait.
func offLoop(serve func(*Server, call)) func(*Server, call) bool {
	return func(s *Server, c call) bool {
		if c.batch == nil {
			serve(s, c)
		}
		return c.batch == nil
	}
}

// route answers a call, or reports false if it is on the loop and would have to wait.
func (s *Server) route(c call) bool {
	if c.Role == transport.Saslauthd {
		return s.saslauthd(c)
	}
	path := c.Path
	if bytes.HasPrefix(path, []byte(envoyPrefix)) {
		path = path[:len(envoyPrefix)]
	}
	switch route := routes[string(path)]; {
	case route.roles&c.Role == 0:
		s.reject(c, http.StatusNotFound, "no such route on this listener")
	case route.method == "", route.method == string(c.Method), route.method == "GET" && string(c.Method) == "HEAD":
		return route.serve(s, c)
	default:
		c.reply.AddHeader("Allow", route.method)
		s.reject(c, http.StatusMethodNotAllowed, "this route takes "+route.method)
	}
	return true
}

// reject answers a request that is itself at fault. No credential is verified.
func (s *Server) reject(c call, status int, cause string) {
	s.logRejected(s.peerOf(c), status)
	writeJSON(c, status, wire.Problem{Error: cause})
}

func writeJSON[T wire.Verdict | wire.Status | wire.CacheStatus | wire.Problem](c call, status int, body T) {
	text, err := json.Marshal(body, jsontext.AllowInvalidUTF8(true)) // a path need not be UTF-8
	if err != nil {
		writeText(c, http.StatusInternalServerError, "cannot encode the reply")
		return
	}
	c.reply.Status, c.reply.Body = status, append(text, '\n')
	c.reply.AddHeader("Content-Type", "application/json")
}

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
