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
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// A call is a well-formed request from an issuer.
type call struct {
	params
	kind  shadow.Kind // of the entries that its route is about
	ctx   context.Context
	peer  transport.Peer
	actor string // the issuer's id
	reach *manage.Reach
}

// An operation is one method of one path.
type operation struct {
	run    func(*Server, *call) reply
	kind   shadow.Kind
	fields []string // that its body may have
	query  []string // the parameters that it takes
}

// routes has the operations of each path, by method.
var routes = map[string]map[string]operation{
	"/v1/tokens": {
		http.MethodGet:  {run: (*Server).list, query: []string{"prefix", "after", "limit", "owner"}},
		http.MethodPost: {run: (*Server).create, fields: bodyFields(shadow.KindToken, true)},
	},
	"/v1/tokens/{id}": {
		http.MethodGet:    {run: (*Server).get},
		http.MethodPatch:  {run: (*Server).update, fields: bodyFields(shadow.KindToken, false)},
		http.MethodDelete: {run: (*Server).delete},
	},
	"/v1/tokens/{id}/rotate": {
		http.MethodPost: {run: (*Server).rotate, fields: []string{"grace", "expires"}},
	},
	"/v1/owners": {
		http.MethodGet:  {run: (*Server).list, kind: shadow.KindOwner, query: []string{"prefix", "after", "limit"}},
		http.MethodPost: {run: (*Server).create, kind: shadow.KindOwner, fields: bodyFields(shadow.KindOwner, true)},
	},
	"/v1/owners/{id}": {
		http.MethodGet:    {run: (*Server).get, kind: shadow.KindOwner},
		http.MethodPatch:  {run: (*Server).update, kind: shadow.KindOwner, fields: bodyFields(shadow.KindOwner, false)},
		http.MethodDelete: {run: (*Server).delete, kind: shadow.KindOwner},
	},
	"/v1/usage": {
		http.MethodGet: {run: (*Server).report, query: []string{"month", "by", "owner"}},
	},
}

// bodyFields returns the fields of a create or a change. Nothing is created disabled.
func bodyFields(kind shadow.Kind, create bool) (names []string) {
	if create {
		names = []string{"id"}
	}
	for _, field := range manage.TextFields {
		if (kind == shadow.KindToken || !field.TokenOnly) && (!create || field.Name != "disabled") {
			names = append(names, field.Name)
		}
	}
	return names
}

// route returns the key in routes for a URL. It splits the path as it was sent,
// and only then decodes the id, so that no id can pass for another route.
func route(u *url.URL) (pattern, id string) {
	// EscapedPath alone would turn %2F into a slash in a path that also has a raw "é".
	segments := strings.Split(cmp.Or(u.RawPath, u.EscapedPath()), "/")
	if len(segments) > 3 {
		var err error
		if id, err = url.PathUnescape(segments[3]); err != nil || id == "" {
			return "", ""
		}
		segments[3] = "{id}"
	}
	return strings.Join(segments, "/"), id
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

	pattern, id := route(r.URL)
	operations := routes[pattern]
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
	c := &call{
		params: params{id: id}, kind: op.kind,
		ctx: conn.work, peer: conn.peer(), actor: caller.Entry.ID(), reach: s.manager.As(caller),
	}
	if err := cmp.Or(c.parseQuery(r.URL.RawQuery, op.query), c.parseBody(body, op.fields)); err != nil {
		return problem(http.StatusBadRequest, err.Error()).to(c.actor)
	}
	if keys := r.Header.Values(wire.IdempotencyHeader); keys != nil && r.Method == http.MethodPost {
		if len(keys) > 1 || keys[0] == "" || len(keys[0]) > maxKeyLen {
			message := fmt.Sprintf("send one Idempotency-Key, of 1 to %d bytes", maxKeyLen)
			return problem(http.StatusBadRequest, message).to(c.actor)
		}
		c.reach = c.reach.WithIdempotencyKey(keys[0], fmt.Sprintf("%s %q %s", pattern, id, canonical(body)))
	}
	return op.run(s, c).to(c.actor)
}

// unreadable answers a request whose body could not be read.
func unreadable(err error) reply {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return problem(http.StatusRequestEntityTooLarge,
			fmt.Sprintf("the body is larger than %d KiB", transport.MaxBodyBytes>>10))
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return problem(http.StatusRequestTimeout, "the request took too long to arrive")
	}
	return problem(http.StatusBadRequest, "the body is cut short or badly chunked")
}
