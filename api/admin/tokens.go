package admin

import (
	"errors"
	"net/http"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow/manage"
)

// maxPageBytes ends a page early. It counts entries as they are stored, and keeps
// a reply within the megabyte that the Go client reads.
const maxPageBytes = 256 << 10

func (s *Server) create(c *call) reply {
	result, err := c.issuer.Create(c.ctx, c.id, c.fields)
	s.logEdit(c, "create", result, err)
	r := edited(http.StatusCreated, result, err, nil) // any use on record is that of an earlier token
	if r.status == http.StatusCreated {
		r.location = wire.TokenPath(result.Entry.ID())
	}
	return r
}

func (s *Server) rotate(c *call) reply {
	result, err := c.issuer.Rotate(c.ctx, c.id, c.grace)
	s.logEdit(c, "rotate", result, err)
	return edited(http.StatusOK, result, err, s.history.get())
}

func (s *Server) update(c *call) reply {
	result, err := c.issuer.Set(c.ctx, c.id, c.fields)
	s.logEdit(c, "set", result, err)
	return edited(http.StatusOK, result, err, s.history.get())
}

func (s *Server) delete(c *call) reply {
	result, err := c.issuer.Delete(c.ctx, c.id)
	s.logEdit(c, "delete", result, err)
	// This also holds for a missing id. Its 404 would end a caller's retries
	// while a host still accepts the token.
	if hosts := unconfirmedHosts(err); hosts != nil {
		return jsonReply(http.StatusAccepted, wire.Unconfirmed{Hosts: hosts})
	}
	if err != nil {
		return failure(err)
	}
	return reply{status: http.StatusNoContent}
}

// edited answers an edit that leaves an entry. A secret that is stored goes to the
// caller whatever else has failed, since a rotation has ended the old one.
func edited(status int, result manage.Result, err error, history *api.LastUse) reply {
	if !result.Stored {
		return failure(err)
	}
	body := wire.EditedToken{
		Token: DescribeToken(result.Entry, history, time.Now()), Secret: string(result.Secret), Unconfirmed: unconfirmedHosts(err),
	}
	switch {
	case body.Unconfirmed != nil:
		return jsonReply(http.StatusAccepted, body)
	case err != nil:
		body.Error = notSynced
		return jsonReply(http.StatusServiceUnavailable, body).causedBy(err)
	}
	return jsonReply(status, body)
}

func unconfirmedHosts(err error) []string {
	if unconfirmed, ok := errors.AsType[*manage.UnconfirmedError](err); ok {
		return unconfirmed.Hosts
	}
	return nil
}

func (s *Server) get(c *call) reply {
	e, err := c.issuer.Get(c.ctx, c.id)
	if err != nil {
		return failure(err)
	}
	return jsonReply(http.StatusOK, DescribeToken(e, s.history.get(), time.Now()))
}

func (s *Server) list(c *call) reply {
	entries, next, err := c.issuer.List(c.ctx, c.page)
	if err != nil {
		return failure(err)
	}
	page := wire.TokenPage{Next: next}
	history, now, size := s.history.get(), time.Now(), 0
	for i, e := range entries {
		if size += len(e.ID()) + len(e.JSON()); size > maxPageBytes && i > 0 {
			page.Next = entries[i-1].ID()
			break
		}
		page.Tokens = append(page.Tokens, DescribeToken(e, history, now))
	}
	return jsonReply(http.StatusOK, page)
}
