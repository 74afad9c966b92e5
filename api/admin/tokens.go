package admin

import (
	"errors"
	"net/http"
	"time"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// maxPageBytes ends a page early. It counts entries as they are stored, and keeps
// a reply within the megabyte that some clients read.
const maxPageBytes = 256 << 10

func (s *Server) create(c *call) reply {
	create, path := c.reach.Create, wire.TokenPath
	if c.kind == shadow.KindOwner {
		create, path = c.reach.CreateOwner, wire.OwnerPath
	}
	result, err := create(c.ctx, c.id, c.fields)
	s.logEdit(c, "create", result, err)
	r := c.edited(http.StatusCreated, result, err, nil) // any use on record is that of an earlier token
	if r.status == http.StatusCreated {
		r.location = path(result.Entry.ID())
	}
	return r
}

func (s *Server) rotate(c *call) reply {
	result, err := c.reach.Rotate(c.ctx, c.id, c.grace, c.fields.Expires)
	s.logEdit(c, "rotate", result, err)
	return c.edited(http.StatusOK, result, err, s.activityOf(result.Entry))
}

func (s *Server) update(c *call) reply {
	result, err := c.reach.Set(c.ctx, c.kind, c.id, c.fields)
	s.logEdit(c, "set", result, err)
	return c.edited(http.StatusOK, result, err, s.activityOf(result.Entry))
}

func (s *Server) delete(c *call) reply {
	result, err := c.reach.Delete(c.ctx, c.kind, c.id)
	s.logEdit(c, "delete", result, err)
	// This also holds for a missing id. Its 404 would end a caller's retries
	// while a host still accepts the token.
	if hosts := unconfirmedHosts(err); hosts != nil {
		return jsonReply(http.StatusAccepted, wire.Unconfirmed{Hosts: hosts})
	}
	if err != nil {
		return c.failure(err)
	}
	return reply{status: http.StatusNoContent}
}

// edited answers an edit that leaves an entry. A secret that is stored goes to the
// caller whatever else has failed, since a rotation has ended the old one.
func (c *call) edited(status int, result manage.Result, err error, activity *usage.Activity) reply {
	if !result.Stored {
		return c.failure(err)
	}
	hosts, message := unconfirmedHosts(err), ""
	if hosts != nil {
		status, err = http.StatusAccepted, nil
	} else if err != nil {
		status, message = http.StatusServiceUnavailable, notSynced
	}
	d := Describer{ByID: func(string) *shadow.Entry { return result.Owner }, Activity: activity, Now: time.Now()}
	if c.kind == shadow.KindOwner {
		body := wire.EditedOwner{Owner: d.Owner(result.Entry), Unconfirmed: hosts, Error: message}
		return jsonReply(status, body).causedBy(err)
	}
	body := wire.EditedToken{
		Token: d.Token(result.Entry), Secret: string(result.Secret), Unconfirmed: hosts, Error: message,
	}
	return jsonReply(status, body).causedBy(err)
}

func unconfirmedHosts(err error) []string {
	if unconfirmed, ok := errors.AsType[*manage.UnconfirmedError](err); ok {
		return unconfirmed.Hosts
	}
	return nil
}

// activityOf returns the use of entries, which are in the order of their ids, or nil if it is not known.
func (s *Server) activityOf(entries ...*shadow.Entry) *usage.Activity {
	if len(entries) == 0 || entries[0] == nil {
		return nil
	}
	activity, _ := s.usage.Activity(entries[0].ID(), entries[len(entries)-1].ID())
	return activity
}

func (s *Server) describer(view manage.View, entries ...*shadow.Entry) Describer {
	owner := func(id string) *shadow.Entry { return view.Get(shadow.KindOwner, id) }
	return Describer{ByID: owner, Activity: s.activityOf(entries...), Now: time.Now()}
}

func (s *Server) get(c *call) reply {
	view, err := c.reach.Read(c.ctx)
	if err != nil {
		return c.failure(err)
	}
	switch e := view.Get(c.kind, c.id); {
	case e == nil:
		return c.failure(shadow.ErrNoSuchID)
	case c.kind == shadow.KindOwner:
		return jsonReply(http.StatusOK, s.describer(view, e).Owner(e))
	default:
		return jsonReply(http.StatusOK, s.describer(view, e).Token(e))
	}
}

func (s *Server) list(c *call) reply {
	view, err := c.reach.Read(c.ctx)
	if err != nil {
		return c.failure(err)
	}
	entries, next := view.List(c.kind, c.page)
	size := 0
	for i, e := range entries {
		if size += len(e.ID()) + len(e.JSON()); size > maxPageBytes && i > 0 {
			entries, next = entries[:i], entries[i-1].ID()
			break
		}
	}
	d := s.describer(view, entries...)
	if c.kind == shadow.KindOwner {
		return jsonReply(http.StatusOK, wire.OwnerPage{Owners: describeEach(entries, d.Owner), Next: next})
	}
	return jsonReply(http.StatusOK, wire.TokenPage{Tokens: describeEach(entries, d.Token), Next: next})
}

func describeEach[T Token | Owner](entries []*shadow.Entry, describe func(*shadow.Entry) T) (described []T) {
	for _, e := range entries {
		described = append(described, describe(e))
	}
	return described
}
