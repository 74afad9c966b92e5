package api

import (
	"bytes"
	"net/http"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/api/internal/wire"
)

const (
	authPath    = "/v1/auth"
	envoyPrefix = "/v1/envoy/"
	verifyPath  = "/v1/verify"
)

type route struct {
	method string         // empty for any
	roles  transport.Role // the listeners that serve it
	// serve reports false, and has no effect, if a call on the loop would have to wait.
	serve func(*Server, call) bool
}

var routes = map[string]route{
	authPath:            {"", localRole | networkRole, (*Server).auth},
	envoyPrefix:         {"", localRole | networkRole, (*Server).envoy},
	verifyPath:          {"POST", localRole | networkRole, (*Server).verify},
	"/v1/status":        {"GET", localRole, offLoop((*Server).status)},
	"/v1/cache/flush":   {"POST", localRole, offLoop((*Server).flushCache)},
	"/v1/cache/enable":  {"POST", localRole, offLoop((*Server).enableCache)},
	"/v1/cache/disable": {"POST", localRole, offLoop((*Server).disableCache)},
	"/v1/reload":        {"POST", localRole, offLoop((*Server).reload)},
	"/healthz":          {"GET", localRole | networkRole | metricsRole, (*Server).healthz},
	"/readyz":           {"GET", localRole | networkRole | metricsRole, offLoop((*Server).readyz)},
	"/metrics":          {"GET", localRole | metricsRole, offLoop((*Server).serveMetrics)},
}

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
	if c.Role == saslauthdRole {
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
