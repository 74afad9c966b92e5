package api

import (
	"bytes"
	"errors"
	"os"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/valyala/fasthttp"

	"github.com/tokend/tokend/api/internal/wire"
)

const (
	authPath    = "/v1/auth"
	envoyPrefix = "/v1/envoy/"
)

type route struct {
	method string // empty for any
	roles  role   // the listeners that serve it
	serve  func(*Server, *fasthttp.RequestCtx)
}

var routes = map[string]route{
	authPath:            {"", localRole | networkRole, (*Server).auth},
	envoyPrefix:         {"", localRole | networkRole, (*Server).envoy},
	"/v1/verify":        {"POST", localRole | networkRole, (*Server).verify},
	"/v1/status":        {"GET", localRole, (*Server).status},
	"/v1/cache/flush":   {"POST", localRole, (*Server).flushCache},
	"/v1/cache/enable":  {"POST", localRole, (*Server).enableCache},
	"/v1/cache/disable": {"POST", localRole, (*Server).disableCache},
	"/healthz":          {"GET", localRole | networkRole | metricsRole, (*Server).healthz},
	"/readyz":           {"GET", localRole | networkRole | metricsRole, (*Server).readyz},
	"/metrics":          {"GET", localRole | metricsRole, func(s *Server, ctx *fasthttp.RequestCtx) { s.metrics.serve(ctx) }},
}

func (s *Server) newHTTPServer(r role) *fasthttp.Server {
	return &fasthttp.Server{
		Handler:        func(ctx *fasthttp.RequestCtx) { s.route(r, ctx) },
		HeaderReceived: skipProxiedBody,
		ErrorHandler:   s.unreadable,
		Logger:         serverLog{s.refusals},

		Concurrency:        maxConnections,
		ReadBufferSize:     maxHeaderBytes,
		MaxRequestBodySize: maxBodyBytes,
		ReadTimeout:        ioTimeout,
		WriteTimeout:       ioTimeout,
		IdleTimeout:        idleTimeout,

		CloseOnShutdown:              true,
		DisablePreParseMultipartForm: true,
		LazyRequestTime:              true,
		NoDefaultContentType:         true,
		NoDefaultServerHeader:        true,
		SecureErrorLogMessage:        true,
	}
}

// routeName takes the path as it was sent. A cleaned one would let a client's
// "..", which Envoy appends, climb out of the scopes that the proxy asked for.
func routeName(h *fasthttp.RequestHeader) []byte {
	path, _, _ := bytes.Cut(h.RequestURI(), []byte("?"))
	if bytes.HasPrefix(path, []byte(envoyPrefix)) {
		return path[:len(envoyPrefix)]
	}
	return path
}

func (s *Server) route(r role, ctx *fasthttp.RequestCtx) {
	switch route := routes[string(routeName(&ctx.Request.Header))]; {
	case route.roles&r == 0:
		s.reject(ctx, fasthttp.StatusNotFound, "no such route on this listener")
	case route.method == "", route.method == string(ctx.Method()), route.method == "GET" && ctx.IsHead():
		route.serve(s, ctx)
	default:
		ctx.Response.Header.Set("Allow", route.method)
		s.reject(ctx, fasthttp.StatusMethodNotAllowed, "this route takes "+route.method)
	}
}

// skipProxiedBody keeps the proxies' routes from waiting for a body, which a
// proxy may announce on its client's behalf and never send. The connection is
// then closed, so that a body which does come is not read as the next request.
func skipProxiedBody(h *fasthttp.RequestHeader) fasthttp.RequestConfig {
	if announcesBody(h) {
		if name := routeName(h); string(name) == authPath || string(name) == envoyPrefix {
			h.SetContentLength(0)
			h.Del("Expect")
			h.SetConnectionClose()
		}
	}
	return fasthttp.RequestConfig{}
}

func announcesBody(h *fasthttp.RequestHeader) bool {
	// The raw lines, because fasthttp forgets "Transfer-Encoding: identity".
	const name = "Transfer-Encoding:"
	for line := range bytes.Lines(h.RawHeaders()) {
		if len(line) > len(name) && bytes.EqualFold(line[:len(name)], []byte(name)) {
			return true
		}
	}
	return h.ContentLength() > 0
}

// unreadable answers a request that could not be read. err may quote it, so only its kind is used.
func (s *Server) unreadable(ctx *fasthttp.RequestCtx, err error) {
	_, longHeaders := errors.AsType[*fasthttp.ErrSmallBuffer](err)
	switch {
	case longHeaders:
		s.reject(ctx, fasthttp.StatusRequestHeaderFieldsTooLarge, "the headers are larger than 64 KiB")
	case errors.Is(err, fasthttp.ErrBodyTooLarge):
		s.reject(ctx, fasthttp.StatusRequestEntityTooLarge, "the body is larger than 64 KiB")
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, fasthttp.ErrTimeout):
		s.reject(ctx, fasthttp.StatusRequestTimeout, "the request did not arrive within "+ioTimeout.String())
	default:
		s.reject(ctx, fasthttp.StatusBadRequest, "not a well-formed HTTP/1.1 request")
	}
}

// reject answers a request that is at fault itself, so that no credential is judged.
func (s *Server) reject(ctx *fasthttp.RequestCtx, status int, cause string) {
	s.refusals.rejected(s.peerOf(ctx), status)
	writeJSON(ctx, status, wire.Problem{Error: cause})
}

func writeJSON[T wire.Verdict | wire.Status | wire.CacheStatus | wire.Problem](ctx *fasthttp.RequestCtx, status int, body T) {
	text, err := json.Marshal(body, jsontext.AllowInvalidUTF8(true)) // a path need not be UTF-8
	if err != nil {
		ctx.Error("cannot encode the reply", fasthttp.StatusInternalServerError)
		return
	}
	ctx.SetStatusCode(status)
	ctx.SetContentType("application/json")
	ctx.SetBody(append(text, '\n'))
}

// serverLog receives fasthttp's messages. Their arguments can quote a request,
// secret and all, so they are dropped unformatted.
type serverLog struct{ refusals *refusalLog }

func (l serverLog) Printf(format string, _ ...any) {
	if strings.Contains(format, "concurrent connections") {
		l.refusals.dropped(peer{}, "too many connections")
	}
}
