package transport

import (
	"sync"

	"github.com/valyala/fasthttp"

	"github.com/tokend/tokend/api/internal/saslauthd"
)

// A Request is what a client has asked. Its slices are valid until it is answered.
type Request struct {
	Role Role // of its listener
	Peer Peer

	Method []byte
	// Path and Query are as they were sent, neither decoded nor cleaned. A cleaned
	// path would let a client's "..", which Envoy appends, climb out of the scopes
	// that the proxy asked for.
	Path, Query []byte
	Body        []byte // empty unless Path is the server's BodyPath

	// Saslauthd is set, and no HTTP field, on a listener for that protocol.
	Saslauthd saslauthd.Request

	header fasthttp.RequestHeader
}

// Headers returns every value of a header, whose name may be in any letter case.
// Trailers are not among them. The next call reuses the outer slice.
func (r *Request) Headers(name string) [][]byte { return r.header.PeekAll(name) }

// An exchange is a request, its reply and their framing.
type exchange struct {
	Request
	reply Reply

	seen            int  // bytes that the parser has looked at
	size            int  // bytes of the input that are this request
	closing         bool // the reply is the connection's last
	unread          bool // the client may go on to send a body that is not read
	expectsContinue bool
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

// takeExchange gives the loop's exchange to the caller, and the loop another.
func (l *loop) takeExchange() *exchange {
	x := l.exchange
	l.exchange = exchanges.Get().(*exchange)
	return x
}

func (x *exchange) recycle() {
	if !x.large() {
		exchanges.Put(x)
	}
}

// large reports whether x should be dropped and not reused. Each header line keeps
// a buffer of the largest size that it has had, so a client that moved a long
// value from line to line could make one exchange hold 60 MiB.
func (x *exchange) large() bool { return x.seen > 4<<10 || cap(x.reply.header) > maxOutput }

func (x *exchange) reset(c *conn) {
	x.Role, x.Peer = c.acceptor.Role, c.peer()
	x.Method, x.Path, x.Query, x.Body, x.Saslauthd = nil, nil, nil, nil, saslauthd.Request{}
	x.seen, x.size, x.closing, x.unread, x.expectsContinue = 0, 0, false, false, false
	x.header.Reset()
	x.reply.reset()
}
