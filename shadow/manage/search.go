package manage

import (
	"context"
	"fmt"
	"slices"

	"github.com/tokend/tokend/shadow"
	token "github.com/tokend/tokend/shadow/secret"
)

var errUnknownSecret = fmt.Errorf("%w: no entry lists this token", shadow.ErrNoSuchID)

// Find returns the entries that list a generated or foreign token, as
// [Selection.Secret] does. It fails with [shadow.ErrNoSuchID] if there is none.
func Find(s *shadow.Snapshot, secret []byte) ([]*shadow.Entry, error) {
	if _, err := newSearch(secret); err != nil {
		return nil, err
	}
	entries := s.BySecret(secret)
	if len(entries) == 0 {
		return nil, errUnknownSecret
	}
	return entries, nil
}

// A search finds the entries that list a token. That may cost a slow hash, so it
// is done on a snapshot, and its answer is used for as long as it still holds.
type search struct {
	secret []byte
	key    string // empty for a foreign token

	searched *shadow.Snapshot
	found    []string // ids
}

// newSearch refuses a text that cannot be a token, so that a bad paste is never
// taken for a token that is gone already.
func newSearch(secret []byte) (*search, error) {
	if err := shadow.CheckSecret(secret); err != nil {
		return nil, invalid("secret", err)
	}
	if key, generated := token.Key(secret); generated {
		return &search{secret: secret, key: string(key)}, nil
	}
	if _, err := shadow.NewForeignCredential(secret); err != nil {
		return nil, invalid("secret", fmt.Errorf("only a generated or foreign token can find its entry: %w", err))
	}
	return &search{secret: secret}, nil
}

func (s *search) owners(current *shadow.Snapshot) ([]string, error) {
	if s.key == "" { // a digest is quick
		return idsOf(current.BySecret(s.secret)), nil
	}
	if s.searched != nil && !slices.ContainsFunc(shadow.Changes(s.searched, current), s.outdatedBy) {
		return s.found, nil
	}
	return nil, needsHashing(func(context.Context) error {
		s.searched, s.found = current, idsOf(current.BySecret(s.secret))
		return nil
	})
}

func (s *search) outdatedBy(c shadow.Change) bool {
	if wasFound := slices.Contains(s.found, c.ID); wasFound || c.New == nil {
		return wasFound
	}
	t := c.New.Token()
	return slices.ContainsFunc(append(t.Previous, t.Current), func(c shadow.Credential) bool { return c.Key == s.key })
}

func idsOf(entries []*shadow.Entry) (ids []string) {
	for _, e := range entries {
		ids = append(ids, e.ID())
	}
	return ids
}
