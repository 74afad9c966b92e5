package api

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/valyala/fasthttp"
)

// renewEvery is how many bytes of requests may pass through one set of buffers.
const renewEvery = 32 << 10

// fullReply is for a connection that finds no place.
var fullReply = func() []byte {
	const body = `{"error":"too many connections"}` + "\n"
	return fmt.Appendf(nil, "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"+
		"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
}()

func (s *Server) newHTTPServer(r role) *fasthttp.Server {
	// The limit on connections is the gate's, and the write timeout is the conn's.
	return &fasthttp.Server{
		Handler:        func(ctx *fasthttp.RequestCtx) { s.handle(r, ctx) },
		HeaderReceived: skipNeedlessBody,
		ErrorHandler:   s.unreadable,
		Logger:         silence{},

		ReadBufferSize:     maxHeaderBytes,
		MaxRequestBodySize: maxBodyBytes,
		ReadTimeout:        ioTimeout,
		IdleTimeout:        idleTimeout,

		CloseOnShutdown:              true,
		DisablePreParseMultipartForm: true,
		LazyRequestTime:              true,
		NoDefaultContentType:         true,
		NoDefaultServerHeader:        true,
		SecureErrorLogMessage:        true,
	}
}

func (s *Server) handle(r role, ctx *fasthttp.RequestCtx) {
	c, h := ctx.Conn().(*conn), &ctx.Request.Header
	c.answer()
	s.route(r, ctx)
	if h.ConnectionClose() && (hasField(h, "Content-Length:") || hasField(h, "Transfer-Encoding:")) {
		c.unread.Store(true)
	}
	forgetLargeRequests(c, &ctx.Request)
	c.awaitClient()
}

// skipNeedlessBody keeps every route but /v1/verify from waiting for a body,
// which a proxy may announce on its client's behalf and never send. The
// connection is then closed, so that a body which does come is not read as the
// next request.
func skipNeedlessBody(h *fasthttp.RequestHeader) fasthttp.RequestConfig {
	length := h.ContentLength()
	if length <= 0 && !hasField(h, "Transfer-Encoding:") {
		return fasthttp.RequestConfig{}
	}
	const chunked = -1
	if string(routeName(h)) != verifyPath || length <= 0 && length != chunked {
		h.SetContentLength(0)
		h.Del("Expect")
		h.SetConnectionClose()
	} else if length > maxBodyBytes {
		h.Del("Expect") // refuse it without first asking for it
	}
	return fasthttp.RequestConfig{}
}

// hasField reads the raw lines, because fasthttp forgets "Transfer-Encoding: identity".
func hasField(h *fasthttp.RequestHeader, nameAndColon string) bool {
	for line := range bytes.Lines(h.RawHeaders()) {
		if n := len(nameAndColon); len(line) > n && line[n-1] == ':' && bytes.EqualFold(line[:n], []byte(nameAndColon)) {
			return true
		}
	}
	return false
}

// forgetLargeRequests drops a request's buffers now and then. fasthttp keeps
// each at the largest size it has had, one for every header line, so a client
// that moves a long value from line to line would make one connection hold
// 60 MiB. A connection starts with no allowance, since its buffers come used.
func forgetLargeRequests(c *conn, r *fasthttp.Request) {
	if c.allowance < 0 {
		*r, c.allowance = fasthttp.Request{}, renewEvery
	}
}

// unreadable answers a request that could not be read. err may quote it, so only its kind is used.
func (s *Server) unreadable(ctx *fasthttp.RequestCtx, err error) {
	_, longHeaders := errors.AsType[*fasthttp.ErrSmallBuffer](err)
	switch {
	case longHeaders:
		s.abandon(ctx, fasthttp.StatusRequestHeaderFieldsTooLarge, "the headers are larger than 64 KiB")
	case errors.Is(err, errTooManyLines):
		s.abandon(ctx, fasthttp.StatusRequestHeaderFieldsTooLarge, errTooManyLines.Error())
	case errors.Is(err, fasthttp.ErrBodyTooLarge):
		s.abandon(ctx, fasthttp.StatusRequestEntityTooLarge, "the body is larger than 64 KiB")
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, fasthttp.ErrTimeout):
		s.abandon(ctx, fasthttp.StatusRequestTimeout, "the request did not arrive within "+ioTimeout.String())
	default:
		s.abandon(ctx, fasthttp.StatusBadRequest, "not a well-formed HTTP/1.1 request")
	}
}

// abandon rejects a request that has not been read to its end, and ends its connection.
func (s *Server) abandon(ctx *fasthttp.RequestCtx, status int, cause string) {
	s.reject(ctx, status, cause)
	ctx.SetConnectionClose()
	ctx.Conn().(*conn).unread.Store(true)
	ctx.Request = fasthttp.Request{} // see forgetLargeRequests
}

// silence takes fasthttp's messages, which can quote a request, secret and all.
type silence struct{}

func (silence) Printf(string, ...any) {}
