package admin_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/verifycache"
)

func (f *fixture) client() *client.Admin {
	c := client.New(f.config.Socket)
	f.t.Cleanup(c.Close)
	return client.NewAdmin(c, f.token+"\r\n")
}

func wantStatus(t *testing.T, status int, err error) *client.AdminError {
	t.Helper()
	refusal, ok := errors.AsType[*client.AdminError](err)
	if !ok || refusal.Status != status {
		t.Fatalf("got %v, want status %d", err, status)
	}
	return refusal
}

func TestClientManagesAToken(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	admin := f.client()
	const id = "cust-é/../100%/rotate"
	expires := time.Date(2099, 1, 1, 1, 0, 0, 0, time.FixedZone("", 3600))
	issued, err := admin.Create(ctx, id, client.TokenFields{
		Scopes: []string{"read"}, Expires: &expires, Comment: new("laptop"), Meta: json.RawMessage(`{"a":1}`),
		Rate: new("5/s"), CIDRs: []string{"192.0.2.0/24"},
	})
	must(t, err)
	summary := func(t client.Token) string {
		return fmt.Sprintf("%s %s %v %v %q %s %q %v", t.ID, t.State, t.Scopes, t.Expires, t.Comment, t.Meta, t.Rate, t.CIDRs)
	}
	check := func(want string, token client.Token, err error) {
		t.Helper()
		if got := summary(token); err != nil || got != id+" "+want {
			t.Errorf("got %s (%v), want %s", got, err, want)
		}
	}
	const full = `[read] 2099-01-01 00:00:00 +0000 UTC "laptop" {"a":1} "5/s" [192.0.2.0/24]`
	check("active "+full, issued.Token, nil)
	token, err := admin.Update(ctx, id, client.TokenFields{Disabled: new(true)})
	check("disabled "+full, token, err)
	_, err = admin.Update(ctx, id, client.TokenFields{
		Scopes: []string{}, Expires: new(time.Time), Comment: new(""), Meta: json.RawMessage{}, Rate: new(""), CIDRs: []string{}, Disabled: new(false),
	})
	must(t, err)
	token, err = admin.Get(ctx, id)
	check(`active [] <nil> "" null "" []`, token, err)

	secrets := []string{issued.Secret}
	for _, grace := range []time.Duration{0, 90 * time.Minute} {
		rotated, err := admin.Rotate(ctx, id, grace)
		must(t, err)
		secrets = append(secrets, rotated.Secret)
	}
	f.wantVerdict(verifycache.Invalid, secrets[0])
	f.wantVerdict(verifycache.Accepted, secrets[1])
	f.wantVerdict(verifycache.Accepted, secrets[2])

	_, err = admin.Create(ctx, id, client.TokenFields{})
	wantStatus(t, 409, err)
	must(t, admin.Delete(ctx, id))
	wantStatus(t, 404, admin.Delete(ctx, id))

	f.change(issuerID, func(t *shadow.Token) { t.Rate = shadow.Rate{Requests: 1, Per: time.Hour} })
	wantStatus(t, 404, admin.Delete(ctx, id))
	if wait := wantStatus(t, 429, admin.Delete(ctx, id)).RetryAfter; wait < 50*time.Minute {
		t.Errorf("RetryAfter is %v, want about an hour", wait)
	}
}

func TestClientManagesAnOwner(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	admin := f.client()
	const id = "cust-a&b/é"
	owner, err := admin.CreateOwner(ctx, id, client.TokenFields{Quota: new("1000/month"), Meta: []byte(`{"plan":"free"}`)})
	if err != nil || owner.Quota != "1000/month" || owner.QuotaResets.Day() != 1 || string(owner.Meta) != `{"plan":"free"}` {
		t.Fatalf("got %+v, %v", owner, err)
	}
	_, err = admin.Create(ctx, "", client.TokenFields{Owner: new("cust-nobody")})
	wantStatus(t, 400, err)
	key, err := admin.Create(ctx, "", client.TokenFields{Owner: new(id)})
	must(t, err)
	other, err := admin.Create(ctx, "", client.TokenFields{})
	must(t, err)

	_, err = admin.UpdateOwner(ctx, id, client.TokenFields{Quota: new("none"), Disabled: new(true)})
	must(t, err)
	f.wantVerdict(verifycache.Disabled, key.Secret)
	var got []string
	for token, err := range admin.ListOwnedBy(ctx, id) {
		must(t, err)
		got = append(got, token.ID, token.Owner, token.State)
	}
	for owner, err := range admin.ListOwners(ctx, "") {
		must(t, err)
		got = append(got, owner.ID, owner.Quota)
	}
	if want := []string{key.ID, id, "disabled", id, ""}; !slices.Equal(got, want) {
		t.Errorf("listed %q, want %q", got, want)
	}
	wantStatus(t, 404, admin.Delete(ctx, id))
	wantStatus(t, 404, admin.DeleteOwner(ctx, key.ID))

	must(t, admin.DeleteOwner(ctx, id))
	_, err = admin.GetOwner(ctx, id)
	wantStatus(t, 404, err)
	_, err = admin.Get(ctx, key.ID)
	wantStatus(t, 404, err)
	f.wantVerdict(verifycache.Accepted, other.Secret)
}

func TestAnExpiredTokenIsRotatedOnlyWithAnExpiry(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	old := f.add(shadow.Token{ID: "cust-1", Expires: time.Unix(1e9, 0)})
	_, err := f.client().Rotate(ctx, "cust-1", 0)
	if refusal := wantStatus(t, 409, err); !strings.Contains(refusal.Message, "has expired") {
		t.Error(refusal)
	}
	renewed, err := f.client().Renew(ctx, "cust-1", time.Hour, time.Time{})
	must(t, err)
	f.wantVerdict(verifycache.Accepted, renewed.Secret)
	f.wantVerdict(verifycache.Invalid, old)
}

func TestClientListsEveryPage(t *testing.T) {
	f := newFixture(t)
	var want, got []string
	must(t, shadow.Edit(t.Context(), f.file, func(d *shadow.Draft) (err error) {
		for i := 0; i < 250 && err == nil; i++ {
			token := shadow.Token{ID: fmt.Sprintf("cust-a&b+%03d", i)}
			_, token.Current = newSecret(t)
			want = append(want, token.ID)
			_, err = d.Put(token)
		}
		return err
	}))
	f.add(shadow.Token{ID: "cust-b"})
	for token, err := range f.client().List(t.Context(), "cust-a&b+") {
		must(t, err)
		got = append(got, token.ID)
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %d ids, want %d", len(got), len(want))
	}
}

func TestClientReportsUnconfirmedRevocations(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	admin, hosts := f.client(), []string{"web-2"}
	f.backend.failAfter(&manage.UnconfirmedError{Hosts: hosts})
	issued, err := admin.Create(ctx, "cust-1", client.TokenFields{})
	if err != nil || !slices.Equal(issued.Unconfirmed, hosts) {
		t.Errorf("Create gives %v and the hosts %v", err, issued.Unconfirmed)
	}
	rotated, rotateErr := admin.Rotate(ctx, "cust-1", 0)
	f.wantVerdict(verifycache.Accepted, rotated.Secret)
	_, updateErr := admin.Update(ctx, "cust-1", client.TokenFields{Disabled: new(true)})
	for _, err := range []error{rotateErr, updateErr, admin.Delete(ctx, "cust-1"), admin.Delete(ctx, "cust-1")} {
		if unconfirmed, ok := errors.AsType[*client.UnconfirmedError](err); !ok || !slices.Equal(unconfirmed.Hosts, hosts) {
			t.Errorf("got %v, want an UnconfirmedError", err)
		}
	}
}
