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
)

// verify serves POST /v1/verify.
func (s *Server) verify(c call) bool {
	request, err := parseVerifyRequest(c)
	if err != nil {
		s.reject(c, http.StatusBadRequest, err.Error())
		return true
	}
	verdict, ok := s.check(c, request.ID, []byte(request.Secret), request.Scopes)
	if !ok {
		return false
	}
	body := wire.Verdict{Reason: string(verdict.Reason)}
	if e := verdict.Entry; verdict.Accepted() {
		body = wire.Verdict{Valid: true, ID: e.ID(), Scopes: strings.Fields(e.Scopes()), Expires: e.Expires()}
	}
	writeJSON(c, describe(c.reply, verdict.Reason, bearerChallenge), body)
	return true
}

func parseVerifyRequest(c call) (wire.VerifyRequest, error) {
	// A caller who writes ?scope= here believes that it is being checked.
	if len(c.Query) > 0 {
		return wire.VerifyRequest{}, errors.New(`this route takes no query; put "scopes" in the body`)
	}
	var body struct {
		wire.VerifyRequest
		Secret *string `json:"secret"` // tells none from an empty one
	}
	if err := json.Unmarshal(c.Body, &body, json.RejectUnknownMembers(true)); err != nil {
		return wire.VerifyRequest{}, explainJSON(err)
	}
	if body.Secret == nil {
		return wire.VerifyRequest{}, errors.New(`the field "secret" is missing`)
	}
	request := body.VerifyRequest
	request.Secret = *body.Secret
	for _, scope := range request.Scopes {
		if err := shadow.CheckScope(scope); err != nil {
			return request, fmt.Errorf(`the field "scopes": %w`, err)
		}
	}
	return request, nil
}

// explainJSON rewords err, whose own message can quote the body.
func explainJSON(err error) error {
	if semantic, ok := errors.AsType[*json.SemanticError](err); ok {
		field, _, _ := strings.Cut(strings.TrimPrefix(string(semantic.JSONPointer), "/"), "/")
		switch {
		case errors.Is(err, json.ErrUnknownName):
			return fmt.Errorf(`unknown field%s; there are only "id", "secret" and "scopes"`, mention(field))
		case field == "":
			return errors.New("the body must be a JSON object")
		case field == "scopes":
			return errors.New(`the field "scopes" must be an array of strings`)
		}
		return fmt.Errorf("the field%s must be a string", mention(field))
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
