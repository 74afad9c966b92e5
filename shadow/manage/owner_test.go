package manage

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tokend/tokend/shadow"
)

func (s store) ids() string { return fmt.Sprint(idsOf(slices.Collect(s.snapshot().Entries("")))) }

func TestOwnersAndTokensKeepToTheirOwnVerbs(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	plan := Fields{Quota: &shadow.Quota{Limit: 1000, Period: shadow.Month}}
	first, second := must(s.m.SetOwner(ctx, "acme", plan)), must(s.m.SetOwner(ctx, "acme", plan))
	if len(first.Changed) != 1 || len(second.Changed) != 0 || s.get("acme").Quota != *plan.Quota {
		t.Errorf("changed %v and then %v", first.Changed, second.Changed)
	}
	if r := s.create("key", Fields{Owner: new("acme")}); r.Owner.ID() != "acme" {
		t.Errorf("the owner is %v", r.Owner)
	}
	defer s.untouched()()
	refusal := func(_ Result, err error) error { return err }
	set := func(id string, f Fields) error { return refusal(s.m.Set(ctx, SetOptions{ID: id, Fields: f})) }
	for _, c := range []struct {
		err  error
		want string
	}{
		{set("key", Fields{Owner: new("nobody")}), "no such owner"},
		{set("key", Fields{Owner: new("key")}), "no such owner"},
		{set("key", Fields{IssuePrefix: new("x")}), "an issuer has no owner"},
		{set("acme", Fields{Comment: new("x")}), "is an owner, not a token"},
		{refusal(s.m.Rotate(ctx, RotateOptions{ID: "acme", Hashing: fast})), "is an owner, not a token"},
		{refusal(s.m.SetOwner(ctx, "-", plan)), "stands for none"},
		{refusal(s.m.SetOwner(ctx, "key", plan)), "is a token, not an owner"},
		{refusal(s.m.SetOwner(ctx, "new", Fields{Scopes: &[]string{"read"}})), "an owner has no scopes"},
		{refusal(s.m.Delete(ctx, Selection{IDs: []string{"acme"}})), "still has tokens"},
		{refusal(s.m.Delete(ctx, Selection{IDs: []string{"acme", "typo"}, WithTokens: true})), "no such id"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("got %v, want %q", c.err, c.want)
		}
	}
}

func TestAnOwnerIsDisabledBeforeItsTokensAreRemoved(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	must(s.m.SetOwner(ctx, "acme", Fields{}))
	for _, id := range []string{"a", "b"} {
		s.create(id, Fields{Owner: new("acme")})
	}
	s.create("other", Fields{})
	all := Selection{IDs: []string{"acme", "b"}, WithTokens: true}

	errFull, writes := errors.New("no room for a large edit"), 0
	s.backend.around = func(_ EditOptions, edit func() error) error {
		if writes++; writes == 2 {
			return errFull
		}
		return edit()
	}
	if _, err := s.m.Delete(ctx, all); !errors.Is(err, errFull) || !s.get("acme").Disabled {
		t.Fatalf("got %v, and %+v", err, s.get("acme"))
	}
	if r := must(s.m.Delete(ctx, all)); len(r.Changed) != 3 || s.ids() != "[other]" {
		t.Errorf("removed %v, and left %s", r.Changed, s.ids())
	}
}

func TestAnEditThatTakesAPrefixAwayKeepsIt(t *testing.T) {
	set := func(f Fields) func(store) Result {
		return func(s store) Result { return must(s.m.Set(s.Context(), SetOptions{ID: "app", Fields: f})) }
	}
	remove := func(ids ...string) func(store) Result {
		return func(s store) Result { return must(s.m.Delete(s.Context(), Selection{IDs: ids})) }
	}
	byHand := func(s store) Result {
		base := s.snapshot()
		return must(s.m.Replace(s.Context(), base, must(base.With(map[string]string{"app": ""}))))
	}
	for name, c := range map[string]struct {
		edit func(store) Result
		left string
	}{
		"deleted":         {remove("app"), "[{cust- 2 prefix:cust-}]"},
		"deleted by hand": {byHand, "[{cust- 2 prefix:cust-}]"},
		"demoted":         {set(Fields{NoIssue: true}), "[{cust- 2 prefix:cust-}]"},
		"narrowed":        {set(Fields{IssuePrefix: new("cust-a")}), "[{cust- 2 prefix:cust-}]"},
		"widened":         {set(Fields{IssuePrefix: new("cust")}), "[{cust- 2 }]"},
		"fewer scopes":    {set(Fields{IssueScopes: new([]string)}), "[]"},
		"with its tokens": {remove("app", "cust-a", "cust-b"), "[]"},
	} {
		s := newStore(t)
		i := s.issuer(10)
		must(i.Create(t.Context(), "cust-a", Fields{}))
		must(i.Create(t.Context(), "cust-b", Fields{}))
		if left := fmt.Sprint(c.edit(s).Left); left != c.left || strings.Contains(s.ids(), "prefix:") != strings.Contains(left, "prefix:") {
			t.Errorf("%s: it leaves %s in %s, want %s", name, left, s.ids(), c.left)
		}
		if after := s.snapshot(); after.ByID("cust-b") != nil && after.IssuedUnder("cust-b") == "" {
			t.Errorf("%s: a customer's token passes for the operator's", name)
		}
	}
}

func TestLimitsOnMetaAndScopesHoldOnlyForNewValues(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	var scopes []string
	for n := range 64 {
		scopes = append(scopes, fmt.Sprintf("%0128d", n))
	}
	deep := []byte(strings.Repeat(`{"a":`, 33) + "1" + strings.Repeat("}", 33))
	s.put(shadow.Token{ID: "old", Current: credential(t, "one"), Scopes: scopes, Meta: deep})
	must(s.m.Set(ctx, SetOptions{ID: "old", Fields: Fields{Comment: new("still editable")}}))

	for want, f := range map[string]Fields{"32 deep": {Meta: &deep}, "8000 bytes": {Scopes: &scopes}} {
		_, createErr := s.m.Create(ctx, CreateOptions{ID: "new", Hashing: fast, Fields: f})
		base, token := s.snapshot(), shadow.Token{ID: "new", Current: credential(t, "two")}
		f.assign(&token)
		d := base.Draft()
		must(d.Put(token))
		_, editErr := s.m.Replace(ctx, base, must(d.Snapshot()))
		for _, err := range []error{createErr, editErr} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
	}
}
