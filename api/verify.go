package api

import (
	"cmp"
	"errors"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/api/internal/jsonbody"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

var verifyFields = []string{"id", "secret", "scopes", "prefix", "cost", "meta", "address"}

// verify serves POST /v1/verify.
func (s *Server) verify(c call) bool {
	// A caller who writes ?scope= here believes that it is being checked.
	if len(c.Query) > 0 {
		return s.reject(c, http.StatusBadRequest, `this route takes no query; put "scopes" in the body`)
	}
	request, hasAddress, err := parseVerifyRequest(c.Body)
	if err != nil {
		return s.reject(c, http.StatusBadRequest, err.Error())
	}
	if !hasAddress {
		request.Address = s.clientAddress(c.Request)
	}
	verdict, ok := s.check(c, &request, "")
	if !ok {
		return false
	}
	body := wire.Verdict{Reason: string(verdict.Reason)}
	if e := verdict.Entry; verdict.Accepted() {
		body = wire.Verdict{
			Valid: true, ID: e.ID(), Owner: e.Owner(), Scopes: strings.Fields(e.Scopes()), Expires: verdict.Expires,
		}
		if verdict.Meta != "" {
			body.Meta = []byte(verdict.Meta)
		}
	}
	describe(c.reply, &verdict, wire.BearerChallenge, request.Scopes)
	writeJSON(c, c.reply.Status, body)
	return true
}

func parseVerifyRequest(text []byte) (r verifycache.Request, hasAddress bool, err error) {
	var body struct {
		wire.VerifyRequest
		// Pointers tell a missing field from an empty one.
		Secret  *string `json:"secret"`
		Prefix  *string `json:"prefix"`
		Address *string `json:"address"`
	}
	if err := json.Unmarshal(text, &body, json.RejectUnknownMembers(true)); err != nil {
		return r, false, jsonbody.Explain(err, verifyFields)
	}
	if body.Secret == nil {
		return r, false, errors.New(`the field "secret" is missing`)
	}
	r = verifycache.Request{ID: body.ID, Secret: []byte(*body.Secret), Scopes: body.Scopes, Meta: body.Meta}
	check := func(field string, fault error) {
		if fault != nil {
			err = cmp.Or(err, jsonbody.InField(field, fault))
		}
	}
	for i := 0; i < len(r.Scopes) && err == nil; i++ {
		check("scopes", shadow.CheckScope(r.Scopes[i]))
	}
	check("meta", checkMetaKeys(r.Meta))
	var fault error
	if body.Prefix != nil {
		r.Prefix = *body.Prefix
		check("prefix", checkPrefix(r.Prefix))
	}
	if body.Cost != nil {
		r.Cost, fault = verifycache.CostOf(int64(*body.Cost))
		check("cost", fault)
	}
	if body.Address != nil {
		r.Address, fault = parseGivenAddress(*body.Address)
		check("address", fault)
	}
	return r, body.Address != nil, err
}
