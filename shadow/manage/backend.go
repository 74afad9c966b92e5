package manage

import (
	"context"
	"strings"

	"github.com/tokend/tokend/shadow"
)

// A Backend keeps the tokens: in one file, or for a fleet of hosts.
type Backend interface {
	// Read returns the tokens as they are now.
	Read(ctx context.Context) (*shadow.Snapshot, error)
	// Edit stores what change makes of the tokens as they are now. It may run
	// change more than once, each time on a new draft. If change fails, Edit
	// stores nothing and returns that error.
	Edit(ctx context.Context, o EditOptions, change func(*shadow.Draft) error) error
}

// EditOptions are the options of [Backend.Edit].
type EditOptions struct {
	Create  bool // take a missing store as one without tokens
	AddOnly bool // the change can only add tokens
	// Stored, if set, is for a Backend that waits for other hosts. It calls Stored
	// before it waits, and the next Edit may then start.
	Stored func()
}

// An UnconfirmedError reports an edit that is stored, but that some hosts of a
// fleet have not confirmed. They may still answer as they did before it.
type UnconfirmedError struct {
	Hosts   []string
	AddOnly bool // the edit only adds tokens, so those hosts accept nothing that they should not
}

func (e *UnconfirmedError) Error() string {
	return "the edit is stored, but these hosts have not confirmed it: " + strings.Join(e.Hosts, ", ")
}

// File returns the Backend for the token.shadow at path. It keeps the parsed
// store between edits, and follows those of other writers.
func File(path string) Backend { return file{shadow.NewEditor(path)} }

type file struct{ editor *shadow.Editor }

// Read refuses a mirror as Edit does, since only its fleet knows the tokens as they are now.
func (f file) Read(context.Context) (*shadow.Snapshot, error) {
	s, err := f.editor.Read()
	if err != nil {
		return nil, err
	}
	if _, isMirror := s.Mirror(); isMirror {
		return nil, shadow.ErrMirror
	}
	return s, nil
}

func (f file) Edit(ctx context.Context, o EditOptions, change func(*shadow.Draft) error) error {
	if o.Create {
		return f.editor.EditOrCreate(ctx, change)
	}
	return f.editor.Edit(ctx, change)
}
