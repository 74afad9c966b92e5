// Package wire holds what the server and the client must read alike: the JSON
// bodies of the HTTP API, and the statuses and headers of its verdicts. It
// imports only the standard library, so that the client does too.
package wire

import (
	"encoding/json"
	"time"
)

// A VerifyRequest is the body of POST /v1/verify.
type VerifyRequest struct {
	ID      string   `json:"id,omitempty"`
	Secret  string   `json:"secret"`
	Scopes  []string `json:"scopes,omitempty"`
	Prefix  string   `json:"prefix,omitempty"`
	Cost    *int     `json:"cost,omitempty"`
	Meta    []string `json:"meta,omitempty"`
	Address string   `json:"address,omitempty"`
}

// A Verdict answers a VerifyRequest. An acceptance has an ID and non-nil
// Scopes, so that a token with none shows []; anything else has only a Reason.
type Verdict struct {
	Valid   bool            `json:"valid"`
	ID      string          `json:"id,omitzero"`
	Owner   string          `json:"owner,omitzero"`
	Scopes  []string        `json:"scopes,omitzero"`
	Expires time.Time       `json:"expires,omitzero"`
	Meta    json.RawMessage `json:"meta,omitzero"`
	Reason  string          `json:"reason,omitzero"`
}

// Status answers GET /v1/status. Only a mirror has the last two fields.
type Status struct {
	Version  string      `json:"version"`
	File     string      `json:"file"`
	Digest   string      `json:"digest"` // of the file's bytes
	LoadedAt time.Time   `json:"loaded_at"`
	Error    string      `json:"error"` // why the file is bad; empty while it is good
	Tokens   int         `json:"tokens"`
	Locked   int         `json:"locked"`
	Hashes   uint64      `json:"hashes"` // stored-hash checks, dummies too
	Reloads  uint64      `json:"reloads"`
	Cache    CacheStatus `json:"cache"`

	UsageError string `json:"usage_error,omitzero"` // why usage.db cannot be written

	Sequence     uint64  `json:"sequence,omitzero"`
	LeaseSeconds float64 `json:"lease_seconds,omitzero"` // time left; zero without a valid lease
}

// CacheStatus is part of Status, and answers POST /v1/cache/*.
type CacheStatus struct {
	Enabled   bool   `json:"enabled"`
	Entries   int    `json:"entries"`
	Hits      uint64 `json:"hits"`
	Misses    uint64 `json:"misses"`
	Contended uint64 `json:"contended"`
	Evictions uint64 `json:"evictions"`
}

// A Problem is the body of an error that is no verdict, such as a 400 or 404. With
// the reason as its Error, it is also the body that a proxy passes on for a refusal.
type Problem struct {
	Error string `json:"error"`
}
