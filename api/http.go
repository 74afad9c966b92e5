package api

import (
	"bytes"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/valyala/fasthttp"

	"github.com/tokend/tokend/api/internal/wire"
)

const (
	authPath    = "/v1/auth"
	envoyPrefix = "/v1/envoy/"
	verifyPath  = "/v1/verify"
)

type route struct {
	method string // empty for any
	roles  role   // the listeners that serve it
	serve  func(*Server, *fasthttp.RequestCtx)
}

var routes = map[string]route{
	authPath:            {"", localRole | networkRole, (*Server).auth},
	envoyPrefix:         {"", localRole | networkRole, (*Server).envoy},
	verifyPath:          {"POST", localRole | networkRole, (*Server).verify},
	"/v1/status":        {"GET", localRole, (*Server).status},
	"/v1/cache/flush":   {"POST", localRole, (*Server).flushCache},
	"/v1/cache/enable":  {"POST", localRole, (*Server).enableCache},
	"/v1/cache/disable": {"POST", localRole, (*Server).disableCache},
	"/healthz":          {"GET", localRole | networkRole | metricsRole, (*Server).healthz},
	"/readyz":           {"GET", localRole | networkRole | metricsRole, (*Server).readyz},
	"/metrics":          {"GET", localRole | metricsRole, func(s *Server, ctx *fasthttp.RequestCtx) { s.metrics.serve(ctx) }},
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
