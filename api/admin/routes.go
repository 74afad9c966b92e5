package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"

	"github.com/tokend/tokend/api/internal/transport"
	"github.com/tokend/tokend/shadow/manage"
)

const tokensPath = "/v1/tokens"

// A call is a well-formed request from an issuer.
type call struct {
	params
	ctx    context.Context
	peer   transport.Peer
	actor  string // the issuer's id
	issuer *manage.Issuer
}

// An operation is one method of one path.
type operation struct {
	run    func(*Server, *call) reply
	fields []string // of its body
	paged  bool     // it takes a query
}

// The operations of each path, by method.
var (
	listOperations = map[string]operation{
		http.MethodGet:  {run: (*Server).list, paged: true},
		http.MethodPost: {run: (*Server).create, fields: createFields},
	}
	tokenOperations = map[string]operation{
		http.MethodGet:    {run: (*Server).get},
		http.MethodPatch:  {run: (*Server).update, fields: updateFields},
		http.MethodDelete: {run: (*Server).delete},
	}
	rotateOperations = map[string]operation{
		http.MethodPost: {run: (*Server).rotate, fields: rotateFields},
	}
)

// route splits the path as it was sent, and only then decodes the id, so that
// no id can pass for another route. It returns nil for an unknown path.
func route(u *url.URL) (operations map[string]operation, id string) {
	// EscapedPath alone would turn %2F into a slash in a path that also has a raw "é".
	path := cmp.Or(u.RawPath, u.EscapedPath())
	if path == tokensPath {
		return listOperations, ""
	}
	rest, found := strings.CutPrefix(path, tokensPath+"/")
	segment, action, hasAction := strings.Cut(rest, "/")
	id, err := url.PathUnescape(segment)
	switch {
	case !found || err != nil || id == "":
	case !hasAction:
		return tokenOperations, id
	case action == "rotate":
		return rotateOperations, id
	}
	return nil, ""
}

func (s *Server) serveHTTP(w http.ResponseWriter, r *http.Request) {
	conn := connectionOf(r)
	reply := s.answer(conn, w, r)
	if reply.status >= http.StatusBadRequest {
		s.logRefused(conn.peer(), reply)
	}
	reply.send(w)
}

// answer takes a request through its checks, in order, and runs it.
func (s *Server) answer(conn connection, w http.ResponseWriter, r *http.Request) reply {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, transport.MaxBodyBytes))
	if err != nil {
		return unreadable(err)
	}
	defer conn.markBusy()()

	operations, id := route(r.URL)
	op, allowed := operations[r.Method]
	switch {
	case operations == nil:
		return problem(http.StatusNotFound, "no such route; an id must be percent-encoded, slashes too")
	case !allowed:
		methods := strings.Join(slices.Sorted(maps.Keys(operations)), ", ")
		w.Header().Set("Allow", methods)
		return problem(http.StatusMethodNotAllowed, "this path takes "+methods)
	}

	caller, refusal := s.authenticate(conn, w.Header(), r)
	if refusal != nil {
		return *refusal
	}
	c := &call{params: params{id: id}, ctx: conn.work, peer: conn.peer(), actor: caller.Entry.ID(), issuer: s.manager.As(caller)}
	if err := c.parse(op, r.URL.RawQuery, body); err != nil {
		return problem(http.StatusBadRequest, err.Error()).to(c.actor)
	}
	return op.run(s, c).to(c.actor)
}

func (p *params) parse(op operation, query string, body []byte) error {
	switch {
	case op.paged:
		if err := p.parsePage(query); err != nil {
			return err
		}
	case query != "":
		// A caller who writes ?grace=1h believes that it is being applied.
		return errors.New("this route takes no query")
	}
	return p.parseBody(body, op.fields)
}

// unreadable answers a request whose body could not be read.
func unreadable(err error) reply {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return problem(http.StatusRequestEntityTooLarge, fmt.Sprintf("the body is larger than %d KiB", transport.MaxBodyBytes>>10))
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return problem(http.StatusRequestTimeout, "the request took too long to arrive")
	}
	return problem(http.StatusBadRequest, "the body is cut short or badly chunked")
}
