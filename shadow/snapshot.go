package shadow

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"iter"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow/internal/token"
)

// A Snapshot is one version of a token.shadow file. It never changes.
type Snapshot struct {
	digest  [sha256.Size]byte
	proxmox bool
	entries []*Entry // sorted by id
	byID    map[string]*Entry
	byKey   map[string]*Entry
	// decoys are the secrets that are not generated tokens, in the order in
	// which they end, latest first.
	decoys []*Credential
}

// index completes a snapshot that has its entries and byID.
func (s *Snapshot) index() {
	slices.SortFunc(s.entries, func(a, b *Entry) int { return strings.Compare(a.id, b.id) })
	s.byKey = make(map[string]*Entry, len(s.entries))
	sharesWith := make(map[*Entry]*Entry)
	for _, e := range s.entries {
		for _, c := range e.credentials {
			if other := s.byKey[c.Key]; other != nil && other != e {
				sharesWith[e], sharesWith[other] = other, e
			} else if c.Key != "" {
				s.byKey[c.Key] = e
			}
		}
	}

	var ending []*Credential
	for i, e := range s.entries {
		if other := sharesWith[e]; other != nil {
			s.lock(i, fmt.Errorf("it shares a KEY with %s", Quote(other.id)))
			continue
		}
		for j := range e.credentials {
			switch c := &e.credentials[j]; {
			case c.Key != "" || e.fault != nil:
			case c.Until.IsZero():
				s.decoys = append(s.decoys, c)
			default:
				ending = append(ending, c)
			}
		}
	}
	slices.SortStableFunc(ending, func(a, b *Credential) int { return b.Until.Compare(a.Until) })
	s.decoys = append(s.decoys, ending...)
}

// lock puts a locked copy in place of an entry, which other snapshots may share.
func (s *Snapshot) lock(i int, fault error) {
	locked := *s.entries[i]
	if locked.fault == nil {
		locked.fault = fault
	}
	s.entries[i], s.byID[locked.id] = &locked, &locked
	for _, c := range locked.credentials {
		delete(s.byKey, c.Key)
	}
}

// Digest returns "sha256:" and the SHA-256 of the file's bytes, in hex.
func (s *Snapshot) Digest() string { return "sha256:" + hex.EncodeToString(s.digest[:]) }

// Proxmox reports whether the file is Proxmox Backup Server's, which holds
// hashes but not whether a token is enabled or has expired.
func (s *Snapshot) Proxmox() bool { return s.proxmox }

// Len returns the number of entries, locked ones included.
func (s *Snapshot) Len() int { return len(s.entries) }

// All yields the entries in the order of their ids, locked ones included.
func (s *Snapshot) All() iter.Seq[*Entry] { return slices.Values(s.entries) }

// ByID returns the entry with that id, or nil.
func (s *Snapshot) ByID(id string) *Entry { return s.byID[id] }

// ByToken returns the entry and live credential that have the KEY of a generated
// token. That proves nothing yet: the token must still match the hash.
func (s *Snapshot) ByToken(text []byte, now time.Time) (e *Entry, c Credential, ok bool) {
	key, ok := token.Key(text)
	if e = s.byKey[string(key)]; !ok || e == nil {
		return nil, Credential{}, false
	}
	c, ok = e.Credential(string(key), now)
	return e, c, ok
}

// Decoy returns the hash of one of the live secrets that are not generated
// tokens, chosen by pick, or false if there is none. Hashing against it makes an
// unknown id as slow as a known one.
func (s *Snapshot) Decoy(pick uint64, now time.Time) (Hash, bool) {
	live := sort.Search(len(s.decoys), func(i int) bool { return !s.decoys[i].Live(now) })
	if live == 0 {
		return Hash{}, false
	}
	return s.decoys[pick%uint64(live)].Hash, true
}
