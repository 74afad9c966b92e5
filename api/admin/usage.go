package admin

import (
	"cmp"
	"net/http"

	"github.com/tokend/tokend/api/usage"
)

func (s *Server) report(c *call) reply {
	query := usage.Query{ByOwner: c.query.Get("by") == "owner"}
	if c.query.Has("by") && !query.ByOwner && c.query.Get("by") != "token" {
		return problem(http.StatusBadRequest, `the parameter "by" must be token or owner`)
	}
	if c.query.Has("month") {
		var err error
		if query.Month, err = usage.ParseMonth(c.query.Get("month")); err != nil {
			return problem(http.StatusBadRequest, `the parameter "month": `+err.Error())
		}
	}
	view, err := c.reach.Read(c.ctx)
	if err != nil {
		return c.failure(err)
	}
	filter := view.UsageFilter(c.ctx)
	query.Keep = func(id, owner, scopes string) bool {
		return (c.page.Owner == "" || owner == c.page.Owner) && filter.Allows(id, owner, scopes)
	}
	report, err := s.usage.Report(query)
	if err = cmp.Or(err, filter.Err); err != nil { // an empty or partial report would pass for a bill
		return cannot("usage cannot be read", err)
	}
	return jsonReply(http.StatusOK, report)
}
