package api

import (
	"net/http"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/api/internal/authheader"
	"github.com/tokend/tokend/api/internal/jsonbody"
	"github.com/tokend/tokend/api/internal/saslauthd"
	"github.com/tokend/tokend/api/internal/wire"
	"github.com/tokend/tokend/verifycache"
)

// This file answers in the protocols that other servers already speak. Each has
// only "yes", "no" and an error.

// temporary reports whether a refusal must be sent as an error, because the secret
// may be good. A client would remember a "no", or ask its user for a new password.
func temporary(reason verifycache.Reason) bool {
	return wire.StatusOf(reason) >= http.StatusTooManyRequests
}

// saslauthd answers a request in that daemon's protocol.
func (s *Server) saslauthd(c call) bool {
	login := c.Saslauthd
	// Without an id the verifier would accept a token alone, and the mail server
	// would let in a user with no name. An empty secret is never correct.
	var cause string
	if len(login.Login) == 0 {
		login.Password, cause = nil, "no login"
	}
	// The service is always required as a scope. One that is empty or no valid
	// scope is held by no token.
	request := verifycache.Request{
		ID: string(login.ID()), Secret: login.Password, Scopes: []string{string(login.Service)},
	}
	verdict, ok := s.check(c, &request, cause)
	switch {
	case !ok:
	case verdict.Accepted():
		c.reply.Body = saslauthd.AppendOK(c.reply.Body)
	case temporary(verdict.Reason):
		c.reply.Body = saslauthd.AppendTryLater(c.reply.Body)
	default:
		c.reply.Body = saslauthd.AppendNo(c.reply.Body, string(verdict.Reason))
	}
	return ok
}

// An introspection is the answer of RFC 7662. A refusal has only Active.
type introspection struct {
	Active   bool    `json:"active"`
	Subject  string  `json:"sub,omitzero"`
	Username string  `json:"username,omitzero"`
	Scope    *string `json:"scope,omitzero"`
	Owner    string  `json:"owner,omitzero"`
	Expires  int64   `json:"exp,omitzero"`
}

// introspect serves POST /v1/introspect.
func (s *Server) introspect(c call) bool {
	g, err := c.guards().parse(introspectSyntax, c.Query)
	if err != nil {
		return s.reject(c, http.StatusBadRequest, err.Error())
	}
	token, tokens := formValue(c.Body, "token")
	scopes, lists := formValue(c.Body, "scope")
	if tokens != 1 || lists > 1 || lists == 1 && scopes == nil {
		return s.reject(c, http.StatusBadRequest, `the body must be a form with one "token", and at most one "scope"`)
	}
	request := g.request
	request.Scopes = slices.AppendSeq(slices.Clip(request.Scopes), strings.FieldsSeq(string(scopes)))
	return answerBearer(s, c, &request, token, func(verdict verifycache.Verdict) introspection {
		e := verdict.Entry
		if !verdict.Accepted() {
			return introspection{}
		}
		answer := introspection{
			Active: true, Subject: e.ID(), Username: e.ID(), Scope: new(e.Scopes()), Owner: e.Owner(),
		}
		if !verdict.Expires.IsZero() {
			answer.Expires = verdict.Expires.Unix()
		}
		return answer
	})
}

// A tokenReview is Kubernetes' answer. It has no spec, which would repeat the token.
type tokenReview struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Status     struct {
		Authenticated bool `json:"authenticated"`
		User          struct {
			Username string   `json:"username"`
			Groups   []string `json:"groups"`
		} `json:"user,omitzero"`
	} `json:"status"`
}

// tokenReview serves POST /v1/tokenreview/SCOPES. kube-apiserver puts its own query in the URL.
func (s *Server) tokenReview(c call) bool {
	g, err := c.guards().parse(tokenReviewSyntax, c.Path[len(tokenReviewPrefix):])
	if err != nil {
		return s.reject(c, http.StatusBadRequest, err.Error())
	}
	if len(g.request.Scopes) == 0 { // or every token would log in to the cluster
		return s.reject(c, http.StatusBadRequest, "this route needs a scope in its path")
	}
	var body struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Spec       struct {
			Token string `json:"token"`
		} `json:"spec"`
	}
	if err := json.Unmarshal(c.Body, &body); err != nil {
		return s.reject(c, http.StatusBadRequest, jsonbody.Explain(err, []string{"apiVersion", "kind", "spec"}).Error())
	}
	const group = "authentication.k8s.io/"
	if body.Kind != "TokenReview" || body.APIVersion != group+"v1" && body.APIVersion != group+"v1beta1" {
		return s.reject(c, http.StatusBadRequest, "the body must be a TokenReview of "+group+"v1 or v1beta1")
	}
	request := g.request
	return answerBearer(s, c, &request, []byte(body.Spec.Token), func(verdict verifycache.Verdict) tokenReview {
		answer := tokenReview{APIVersion: body.APIVersion, Kind: body.Kind}
		// The prefix keeps an id or a scope from naming a user or group of the cluster, such as system:masters.
		if status := &answer.Status; verdict.Accepted() {
			status.Authenticated, status.User.Username = true, "tokend:"+verdict.Entry.ID()
			for scope := range strings.FieldsSeq(verdict.Entry.Scopes()) {
				status.User.Groups = append(status.User.Groups, "tokend:"+scope)
			}
		}
		return answer
	})
}

// answerBearer checks what a client sent to another server as a bearer token. It
// answers 200 with body for a yes or a no, and an HTTP error for anything else.
func answerBearer[T introspection | tokenReview](
	s *Server, c call, request *verifycache.Request, token []byte, body func(verifycache.Verdict) T,
) bool {
	found := authheader.ParseAPIKey(token)
	request.ID, request.Secret, request.Whole = string(found.ID), found.Secret, found.Whole
	verdict, ok := s.check(c, request, "")
	switch {
	case !ok:
	case temporary(verdict.Reason):
		describe(c.reply, &verdict, "", nil)
		writeJSON(c, c.reply.Status, wire.Problem{Error: string(verdict.Reason)})
	default:
		c.reply.AddHeader("Cache-Control", "no-store")
		writeJSON(c, http.StatusOK, body(verdict))
	}
	return ok
}
