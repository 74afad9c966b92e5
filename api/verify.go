package api

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

// verify serves POST /v1/verify.
func (s *Server) verify(c call) bool {
	request, err := s.parseVerifyRequest(c)
	if err != nil {
		s.reject(c, http.StatusBadRequest, err.Error())
		return true
	}
	verdict, ok := s.check(c, request, "")
	if !ok {
		return false
	}
	body := wire.Verdict{Reason: string(verdict.Reason)}
	if e := verdict.Entry; verdict.Accepted() {
		body = wire.Verdict{Valid: true, ID: e.ID(), Scopes: strings.Fields(e.Scopes()), Expires: e.Expires()}
	}
	writeJSON(c, describe(c.reply, verdict, wire.BearerChallenge, request.Scopes), body)
	return true
}

func (s *Server) parseVerifyRequest(c call) (request verifycache.Request, err error) {
	// A caller who writes ?scope= here believes that it is being checked.
	if len(c.Query) > 0 {
		return request, errors.New(`this route takes no query; put "scopes" in the body`)
	}
	var body struct {
		wire.VerifyRequest
		// Pointers tell a missing field from an empty one.
		Secret  *string `json:"secret"`
		Address *string `json:"address"`
	}
	if err := json.Unmarshal(c.Body, &body, json.RejectUnknownMembers(true)); err != nil {
		return request, explainJSON(err)
	}
	if body.Secret == nil {
		return request, errors.New(`the field "secret" is missing`)
	}
	for _, scope := range body.Scopes {
		if err := shadow.CheckScope(scope); err != nil {
			return request, fmt.Errorf(`the field "scopes": %w`, err)
		}
	}
	request = verifycache.Request{ID: body.ID, Secret: []byte(*body.Secret), Scopes: body.Scopes}
	if body.Address == nil {
		request.Address = s.clientAddress(c.Request)
	} else if address, ok := parseGivenAddress(*body.Address); ok {
		request.Address = address
	} else {
		return request, errors.New(`the field "address" must be an IP address`)
	}
	return request, nil
}

// explainJSON rewords err, whose own message can quote the body.
func explainJSON(err error) error {
	if semantic, ok := errors.AsType[*json.SemanticError](err); ok {
		field, _, _ := strings.Cut(strings.TrimPrefix(string(semantic.JSONPointer), "/"), "/")
		switch {
		case errors.Is(err, json.ErrUnknownName):
			return fmt.Errorf(`unknown field%s; there are only "id", "secret", "scopes" and "address"`, wire.Mention(field))
		case field == "":
			return errors.New("the body must be a JSON object")
		case field == "scopes":
			return errors.New(`the field "scopes" must be an array of strings`)
		}
		return fmt.Errorf("the field%s must be a string", wire.Mention(field))
	}
	syntax, ok := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case errors.Is(err, jsontext.ErrDuplicateName):
		return errors.New("a field is given twice")
	case ok:
		return fmt.Errorf("the body is not valid JSON in UTF-8, at byte %d", syntax.ByteOffset)
	}
	return errors.New("the body is not valid JSON")
}
