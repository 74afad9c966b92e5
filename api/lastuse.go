package api

import "github.com/tokend/tokend/api/internal/lastuse"

// LastUse is what a daemon has saved about when its tokens were accepted.
type LastUse = lastuse.History

// ReadLastUse reads what a daemon with that [Config.StateDir] last saved.
func ReadLastUse(stateDir string) (*LastUse, error) { return lastuse.Read(stateDir) }

// ReadLastUseOf is [ReadLastUse] for one id, and is much faster on a large store.
// The result knows nothing of any other id.
func ReadLastUseOf(stateDir, id string) (*LastUse, error) { return lastuse.ReadOne(stateDir, id) }
