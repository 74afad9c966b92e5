package shadow

import "time"

// OpenUnwatched opens a store that has only its stat to notice changes by.
var OpenUnwatched = newStore

// EncodeEntry writes a token and reads it back.
var EncodeEntry = encodeEntry

// Differences names the fields in which two tokens differ in meaning.
var Differences = differences

// Watch starts the watcher of an unwatched store.
func (s *Store) Watch(rearm time.Duration) { s.startWatching(rearm) }

// Readings counts the times that the file has been read.
func (s *Store) Readings() uint64 { return s.begun.Load() }

// Settled reports whether the store takes an unchanged stamp for an unchanged file.
func (s *Store) Settled() bool { return s.latest.Load().settled }

// ReadAcross reads a file that meanwhile changes between its examining and its parsing.
func ReadAcross(path string, meanwhile func()) (*Snapshot, error) {
	f, err := open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	c, err := examine(f)
	if err != nil {
		return nil, err
	}
	meanwhile()
	return c.parse(&Snapshot{})
}
