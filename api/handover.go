package api

import "io"

// WriteHandover writes the cache and the rate buckets for the next process. Call
// it after [Server.Serve] has returned. What it writes must stay in memory: see
// [verifycache.Verifier.WriteHandover].
func (s *Server) WriteHandover(w io.Writer) error { return s.verifier.WriteHandover(w) }

// ReadHandover takes over what [Server.WriteHandover] wrote. Call it before
// [Server.Serve]. After an error the server starts cold, as it would without it.
func (s *Server) ReadHandover(r io.Reader) error { return s.verifier.ReadHandover(r) }
