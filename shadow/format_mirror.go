package shadow

import (
	"errors"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/tokend/tokend/shadow/internal/sidefile"
)

// ErrMirror reports an edit of a fleet's mirror, which the next update from the fleet would undo.
var ErrMirror = errors.New("this store is a fleet's mirror, so it is changed by editing the fleet")

// A Mirror says which state of which fleet a file is a copy of. It is the field
// "fleet" of a file of version 2.
type Mirror struct {
	Fleet    string        // the fleet's id
	Sequence uint64        // counts the fleet's edits
	Nonce    string        // random for each edit, so that two histories can be told apart
	Lease    time.Duration // how long a host may answer without hearing from the fleet; zero for no limit
}

// Mirror returns what the file is a mirror of, and whether it is one.
func (s *Snapshot) Mirror() (Mirror, bool) { return s.mirror, s.mirror != Mirror{} }

type storedMirror struct {
	ID       string  `json:"id"`
	Sequence *uint64 `json:"sequence"`
	Nonce    string  `json:"nonce"`
	// Lease is required, so that a file cannot lose its lease by losing a field.
	Lease string `json:"lease"`
}

// isMirrorWord keeps a fleet's id and nonce short, and safe to show.
func isMirrorWord(text string) bool { return CheckScope(text) == nil }

func encodeMirror(m Mirror) string {
	stored := storedMirror{m.Fleet, &m.Sequence, m.Nonce, m.Lease.String()}
	text, _ := json.Marshal(stored, oneLine) // strings and numbers cannot fail
	return string(text)
}

func decodeMirror(text []byte) (Mirror, error) {
	var stored storedMirror
	err := json.Unmarshal(text, &stored, json.RejectUnknownMembers(true))
	lease, leaseErr := time.ParseDuration(stored.Lease)
	if err != nil || leaseErr != nil || lease < 0 || stored.Sequence == nil ||
		!isMirrorWord(stored.ID) || !isMirrorWord(stored.Nonce) {
		return Mirror{}, errors.New(`"fleet" must have exactly an "id", a "sequence", a "nonce" and a "lease", ` +
			`as tokend writes them`)
	}
	return Mirror{stored.ID, *stored.Sequence, stored.Nonce, lease}, nil
}

// refuseMirror also refuses an ordinary store that was put back on a host which has joined a fleet.
func refuseMirror(path string, current *Snapshot) error {
	_, isMirror := current.Mirror()
	if isMirror || sidefile.Exists(path, sidefile.Settings) || sidefile.Exists(path, sidefile.Lease) {
		return fileError(path, ErrMirror)
	}
	return nil
}
