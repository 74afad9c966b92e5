package verifycache

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/shadow"
)

const foreignToken = "shop_live_0123456789abcdef0123456789abcdef"

func (r *rig) createForeign(id, token string) string {
	r.t.Helper()
	credential, err := shadow.NewForeignCredential([]byte(token))
	r.must(err)
	r.put(shadow.Token{ID: id, Current: credential})
	return token
}

func basic(name, password string) Request {
	return Request{ID: name, Secret: []byte(password), Basic: true}
}

// split returns the request for a Bearer value that holds a colon.
func split(value string) Request {
	id, secret, _ := strings.Cut(value, ":")
	return Request{ID: id, Secret: []byte(secret), Whole: []byte(value)}
}

func TestForeignTokenNeedsNoIDHashOrBudget(t *testing.T) {
	r := newRig(t, Options{})
	token := r.createForeign("shop", foreignToken[:20])
	r.create("mail", "hunter2")
	r.expectLeft("shop", 100)
	r.fillOtherLane()
	for _, id := range []string{"", "shop"} {
		equal(t, "id", r.expect(Accepted, noHash, id, token).Entry.ID(), "shop")
	}
	for _, id := range []string{"mail", "nobody", "oauth2"} {
		equal(t, "wrong id", r.expect(Invalid, noHash, id, token).Cause, "the name is not the token's id")
	}
	r.change("shop", func(t *shadow.Token) { t.Disabled = true })
	r.expect(Disabled, noHash, "", token)
	r.delete("shop")
	r.expect(Invalid, noHash, "", token)
}

func TestDigestIsNotItsOwnToken(t *testing.T) {
	r := newRig(t, Options{})
	sum := sha256.Sum256([]byte(r.createForeign("shop", foreignToken)))
	for _, text := range []string{fmt.Sprintf("%x", sum), fmt.Sprintf("$foreign-sha256$%x", sum), string(sum[:])} {
		for _, request := range []Request{{Secret: []byte(text)}, {ID: "shop", Secret: []byte(text)}, basic(text, ""), split(text + ":")} {
			r.expectRequest(Invalid, noHash, request)
		}
	}
}

func TestValueThatCannotBeAForeignTokenNeverMatches(t *testing.T) {
	r := newRig(t, Options{})
	for i, text := range []string{foreignToken[:19], foreignToken + " x", foreignToken + "é"} {
		hash, err := shadow.ParseHash(fmt.Sprintf("$foreign-sha256$%x", sha256.Sum256([]byte(text))))
		r.must(err)
		r.put(shadow.Token{ID: fmt.Sprint(i), Current: shadow.Credential{Hash: hash}})
		r.expect(Invalid, noHash, "", text)
		r.expect(Invalid, noHash, fmt.Sprint(i), text)
	}
}

func TestForeignTokenLastsForItsGrace(t *testing.T) {
	r := newRig(t, Options{})
	old := r.createForeign("shop", foreignToken)
	next := r.rotate("shop", generate(), time.Hour)
	r.expect(Accepted, noHash, "", old)
	r.move(time.Hour)
	r.expect(Invalid, noHash, "", old)
	r.expect(Invalid, noHash, "shop", old)
	r.expect(Accepted, oneHash, "", next)
}

func TestValueWithAColonIsTriedWholeFirst(t *testing.T) {
	r := newRig(t, Options{})
	password := r.create("mail", "a-password-of-some-length")
	equal(t, "id", r.expectRequest(Accepted, oneHash, split("mail:"+password)).Subject, "mail")
	r.createForeign("shop", "mail:"+password)
	equal(t, "id", r.expectRequest(Accepted, noHash, split("mail:"+password)).Subject, "shop")
	equal(t, "id", r.expectRequest(Accepted, noHash, split("shop:mail:"+password)).Subject, "shop")
	equal(t, "id", r.expectRequest(Accepted, noHash, basic("mail", password)).Subject, "mail")
}

func TestBasicNames(t *testing.T) {
	r := newRig(t, Options{})
	for id, token := range map[string]string{"ci": r.create("ci", generate()), "shop": r.createForeign("shop", foreignToken)} {
		r.Verify(t.Context(), "", []byte(token))
		other := r.create("other", generate())
		r.create("git", generate())
		for _, request := range []Request{
			basic(id, token), basic("", token), basic("oauth2", token), basic("__token__", token),
			basic(token, ""), basic(token, "x-oauth-basic"), basic(token, other),
		} {
			equal(t, "id", r.expectRequest(Accepted, noHash, request).Subject, id)
		}
		for _, name := range []string{"other", "git", "admin", "OAuth2"} {
			equal(t, "wrong id", r.expectRequest(Invalid, noHash, basic(name, token)).Cause, "the name is not the token's id")
		}
		r.expectRequest(Invalid, noHash, basic(generate(), token)) // the password is ignored

		// Outside Basic, a name is always an id.
		r.expect(Invalid, noHash, "oauth2", token)
		r.expect(Invalid, noHash, token, "x-oauth-basic")
		r.expectRequest(Invalid, noHash, split("oauth2:"+token))
	}
}

func TestBasicNameThatIsAnIDMeansThatID(t *testing.T) {
	r := newRig(t, Options{})
	r.create(r.createForeign("shop", foreignToken), "hunter2")
	r.create("api", "letmein")
	r.expectRequest(Invalid, noHash, basic(foreignToken, ""))
	equal(t, "id", r.expectRequest(Accepted, oneHash, basic(foreignToken, "hunter2")).Subject, foreignToken)
	equal(t, "id", r.expectRequest(Accepted, oneHash, basic("api", "letmein")).Subject, "api")
}

func TestEveryNameCostsTheSameToGuessAt(t *testing.T) {
	var scheme string
	r := newRig(t, Options{OnHash: func(s string, _ time.Duration) { scheme = s }})
	r.createForeign("shop", foreignToken)
	r.create("git", "hunter2")
	for _, name := range []string{"git", "oauth2", "shop", "nobody"} {
		for _, guess := range []string{"guess", foreignToken + "x"} {
			r.expectRequest(Invalid, oneHash, basic(name, guess))
			equal(t, "scheme", scheme, "argon2id")
		}
	}
	r.expectRequest(Invalid, oneHash, basic("oauth2", "hunter2"))
}
