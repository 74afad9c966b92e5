package manage

import (
	"strings"

	"github.com/tokend/tokend/shadow"
)

// A LeftPrefix is a prefix that an edit has taken from an issuer, with tokens left under it.
// They stay valid, and are still accepted only where a scope or a prefix is asked for.
type LeftPrefix struct {
	Prefix string
	Tokens int
	// KeptIn is the id of the entry that the edit has added to keep the prefix.
	// It is empty if other entries cover all of those tokens.
	KeptIn string
}

// keepPrefixes ends every change. Without it, deleting an issuer would let its
// customers' tokens through each guard that asks for no scope.
func keepPrefixes(d *shadow.Draft, r *Result) error {
	var taken []string
	for _, c := range d.Pending() {
		if prefix := prefixOf(c.Old); prefix != "" && prefix != prefixOf(c.New) {
			taken = append(taken, prefix)
		}
	}
	for _, prefix := range sortedSet(taken) { // a prefix comes before the longer ones that it covers
		s, err := d.Snapshot()
		if err != nil {
			return err
		}
		left, kept := LeftPrefix{Prefix: prefix}, shadow.KeptPrefix(prefix)
		for e := range s.From(prefix) {
			if !strings.HasPrefix(e.ID(), prefix) {
				break
			}
			if left.Tokens++; s.IssuedUnder(e.ID()) == "" {
				left.KeptIn = kept.ID
			}
		}
		if left.KeptIn != "" {
			if _, err := d.Put(kept); err != nil {
				return err
			}
		}
		if left.Tokens > 0 {
			r.Left = append(r.Left, left)
		}
	}
	return nil
}

// prefixOf returns "" unless e is an issuer. The prefix of a locked one may be
// the start of no valid id, and then there is nothing to keep.
func prefixOf(e *shadow.Entry) string {
	if e == nil {
		return ""
	}
	if issuer, _ := e.Issuer(); shadow.CheckID(issuer.Prefix+"x") == nil {
		return issuer.Prefix
	}
	return ""
}
