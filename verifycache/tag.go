package verifycache

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"sync"
)

const keySize = sha256.Size

// A tag is the HMAC of an id and a secret. Without the key it reveals nothing about either.
type tag [sha256.Size]byte

func (t tag) equal(other tag) bool { return hmac.Equal(t[:], other[:]) }

// A tagger makes tags with HMAC-SHA-256 under a random key of its own.
type tagger struct {
	key  []byte
	macs sync.Pool // of *keyedMAC; keying costs more than a tag does
}

type keyedMAC struct {
	hash.Hash
	scratch []byte
}

func newTagger() *tagger {
	key := make([]byte, keySize)
	rand.Read(key) // never fails
	return newKeyedTagger(key)
}

func newKeyedTagger(key []byte) *tagger {
	t := &tagger{key: key}
	t.macs.New = func() any {
		mac := &keyedMAC{Hash: hmac.New(sha256.New, key)}
		mac.Reset() // saves the keyed state, which each later Reset copies back whole
		return mac
	}
	return t
}

func (t *tagger) tag(id string, secret []byte) tag {
	mac := t.macs.Get().(*keyedMAC)
	defer t.macs.Put(mac)
	return mac.tag(id, secret)
}

// tag leaves neither id nor secret behind, since a MAC may stay long in the pool.
func (mac *keyedMAC) tag(id string, secret []byte) tag {
	// The length keeps ("ab", "c") apart from ("a", "bc").
	mac.scratch = append(binary.AppendUvarint(mac.scratch[:0], uint64(len(id))), id...)
	mac.Write(mac.scratch)
	clear(mac.scratch)
	mac.Write(secret)
	mac.scratch = mac.Sum(mac.scratch[:0])
	mac.Reset() // overwrites SHA-256's block buffer, which holds the end of the secret
	return tag(mac.scratch)
}
