package manage

import (
	"errors"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/internal/token"
)

// A publicText is a text that the store keeps in the clear, and that logs and lists show.
type publicText struct{ field, text string }

func publicTexts(t shadow.Token) []publicText {
	// Formatting undoes escapes such as \u0074, which would hide a token from the search.
	meta := jsontext.Value(slices.Clone(t.Meta))
	_ = meta.Format(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)) // on failure it stays as it is
	texts := []publicText{{"id", t.ID}, {"comment", t.Comment}, {"meta", string(meta)}}
	for _, scope := range t.Scopes {
		texts = append(texts, publicText{"scopes", scope})
	}
	if t.Issues != nil {
		texts = append(texts, publicText{"issues", t.Issues.Prefix})
		for _, scope := range t.Issues.Scopes {
			texts = append(texts, publicText{"issues", scope})
		}
	}
	return texts
}

// checkNoSecret refuses a generated token in any public text of t, and also
// secret (which may be nil) if that is a foreign token. Texts that old holds
// too pass, so that an entry with such a fault can still be changed and revoked.
func checkNoSecret(t, old shadow.Token, secret *newSecret) error {
	for _, p := range publicTexts(t) {
		leaks := shadow.ContainsToken(p.text) || secret.isForeignIn(p.text)
		if leaks && !slices.Contains(publicTexts(old), p) {
			return invalid(p.field, errors.New("a token does not belong in the "+p.field+", where it would be stored and shown in the clear"))
		}
	}
	return nil
}

// isForeignIn reports whether s is a foreign token that text holds. If only its
// digest is known, it is found only as a whole word.
func (s *newSecret) isForeignIn(text string) bool {
	switch {
	case s == nil:
		return false
	case s.text != nil:
		return s.hashing.Scheme == Foreign && token.ForeignShaped(s.text) && strings.Contains(text, string(s.text))
	}
	digest := s.credential.Hash
	return digest.Foreign() && slices.ContainsFunc(strings.Fields(text), func(word string) bool { return digest.Verify([]byte(word)) })
}
