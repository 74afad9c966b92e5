package verifycache

import (
	"encoding/binary"
	"time"

	"github.com/tokend/tokend/shadow"
)

// A slot names one secret of one token.
type slot struct {
	id  string
	key string // empty for the secret that is not a generated token
}

// A claim is the stored hash that a presented secret has to match.
type claim struct {
	slot
	hash shadow.Hash
	// decoy marks a hash that belongs to another id. It is computed so that the
	// refusal takes the usual time, and its result never counts.
	decoy bool
	entry *shadow.Entry // nil for an unknown id
	// idHash picks the guess budget's bucket. It is unset for generated tokens.
	idHash uint64
}

// claim finds the hash to check. It reports false where the refusal is certain
// and its speed gives no id away.
func (v *Verifier) claim(snapshot *shadow.Snapshot, id string, secret []byte, now time.Time) (claim, bool) {
	if shadow.TokenShaped(secret) {
		entry, credential, ok := snapshot.ByToken(secret, now)
		if !ok {
			return claim{entry: snapshot.ByID(id)}, false
		}
		return claim{slot: slot{entry.ID(), credential.Key}, hash: credential.Hash, entry: entry}, true
	}

	c := claim{slot: slot{id: id}, entry: snapshot.ByID(id)}
	if id == "" || shadow.CheckSecret(secret) != nil {
		return c, false
	}
	tag := v.ids.tag(id, nil)
	c.idHash = binary.LittleEndian.Uint64(tag[:])
	if c.entry != nil {
		if credential, ok := c.entry.Credential("", now); ok {
			c.id, c.hash = c.entry.ID(), credential.Hash // the cache keeps no string of the caller's
			return c, true
		}
	}
	c.hash, c.decoy = snapshot.Decoy(binary.LittleEndian.Uint64(tag[8:]), now)
	return c, c.decoy
}

func (c claim) refuse(reason Reason) Verdict {
	if c.entry == nil {
		return Verdict{Reason: reason}
	}
	return Verdict{Reason: reason, Subject: c.entry.ID()}
}
