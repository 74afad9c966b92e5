package proof

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// A state is all that the model knows of one id. An absent id has no secret.
type state struct {
	secret   string
	disabled bool
}

func (s state) verdict(secret string) string {
	switch {
	case s.secret == "" || secret != s.secret:
		return "invalid"
	case s.disabled:
		return "disabled"
	}
	return "accepted"
}

// after returns the state after e, and whether e is done or refused.
func (s state) after(e edit) (next state, done bool) {
	if (s.secret == "") != (e.verb == "create") {
		return s, false
	}
	switch e.verb {
	case "create", "rotate":
		s.secret = e.secret
	case "disable", "enable":
		s.disabled = e.verb == "disable"
	case "delete":
		s = state{}
	}
	return s, true
}

// The ways to change the file.
const (
	byCLI      = "the CLI"
	byRename   = "rename"
	byTruncate = "truncate and write"
	byAPI      = "the management API"
	// byHiddenLink overwrites through a link in another directory, which the daemon's
	// watcher does not see, and puts the old mtime back.
	byHiddenLink = "stealth"
)

// settling is more than the daemon takes to trust a file's stat. Until then it
// reads the file for every request, which would hide a fault in its stat.
const settling = 30 * time.Millisecond

var cheap = shadow.Cost{MemoryKiB: 8, Passes: 1, Threads: 1}

type edit struct {
	verb, id, way string
	secret        string // for create and rotate; if empty, perform fills in a generated token
	cost          shadow.Cost
}

func randomEdit(r *rand.Rand, id string) edit {
	e := edit{
		verb: pick(r, "create", "create", "rotate", "rotate", "disable", "enable", "delete"), id: id,
		way: pick(r, byCLI, byCLI, byRename, byTruncate, byHiddenLink), cost: cheap,
	}
	if r.IntN(2) == 0 {
		e.secret = chosenSecret(r)
	}
	return e
}

// chosenSecret is long enough to be outside the guess budget.
func chosenSecret(r *rand.Rand) string { return fmt.Sprintf("%016x%016x", r.Uint64(), r.Uint64()) }

// An editor changes the file of a sandbox while its daemon is asked.
type editor struct {
	*rig.Host
	admin *client.Admin // for byAPI
	// layout makes rewrites keep tokend's own layout, of which the daemon parses only the changed lines.
	layout   bool
	rewrites atomic.Uint64 // odd while the file is being written in place
}

// perform reports whether e was done or refused.
func (s *editor) perform(e *edit) (done bool, err error) {
	switch e.way {
	case byCLI:
		return s.runVerb(e)
	case byAPI:
		return s.callAPI(e)
	}
	return s.rewrite(e)
}

func (s *editor) runVerb(e *edit) (done bool, err error) {
	args, makesSecret := []string{e.verb, e.id}, e.verb == "create" || e.verb == "rotate"
	if makesSecret {
		args = append(args, fmt.Sprint("--argon2-memory=", e.cost.MemoryKiB), fmt.Sprint("--argon2-passes=", e.cost.Passes),
			fmt.Sprint("--secret-stdin=", e.secret != ""))
	}
	out, err := s.Run(e.secret, args...)
	if e.secret == "" && makesSecret {
		e.secret = out
	}
	if exitCode(err) == 1 {
		return false, nil
	}
	return err == nil, err
}

// callAPI always makes a generated token.
func (s *editor) callAPI(e *edit) (done bool, err error) {
	ctx := context.Background()
	var issued client.IssuedToken
	switch e.verb {
	case "create":
		issued, err = s.admin.Create(ctx, e.id, client.TokenFields{})
	case "rotate":
		issued, err = s.admin.Rotate(ctx, e.id, 0)
	case "delete":
		err = s.admin.Delete(ctx, e.id)
	default:
		_, err = s.admin.Update(ctx, e.id, client.TokenFields{Disabled: new(e.verb == "disable")})
	}
	e.secret = issued.Secret
	if refusal, ok := errors.AsType[*client.AdminError](err); ok && (refusal.Status == 404 || refusal.Status == 409) {
		return false, nil
	}
	return err == nil, err
}

// rewrite edits without tokend's code. It takes the writers' file lock, or it could undo the CLI's edits.
func (s *editor) rewrite(e *edit) (done bool, err error) {
	if e.secret == "" {
		e.secret = string(shadow.GenerateToken())
	}
	credential, err := shadow.NewCredential([]byte(e.secret), e.cost)
	if err != nil {
		return false, err
	}
	lock, err := os.Open(s.File + ".lock")
	if err != nil {
		return false, err
	}
	defer lock.Close()
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX); err != nil {
		return false, err
	}
	old, err := os.ReadFile(s.File)
	var doc rawDocument
	if err := errors.Join(err, json.Unmarshal(old, &doc)); err != nil {
		return false, err
	}
	raw, exists := doc.Tokens[e.id]
	var token entry
	switch {
	case exists == (e.verb == "create"):
		return false, nil
	case exists:
		err = json.Unmarshal(raw, &token)
	}
	if e.verb == "disable" || e.verb == "enable" {
		token.Disabled = e.verb == "disable"
	} else {
		token.Key, token.Hash = credential.Key, credential.Hash.Text()
	}
	raw, marshalErr := json.Marshal(token)
	if doc.Tokens[e.id] = raw; e.verb == "delete" {
		delete(doc.Tokens, e.id)
	}
	text, compactErr := json.Marshal(doc)
	if err := errors.Join(err, marshalErr, compactErr); err != nil {
		return false, err
	}
	if s.layout {
		text = doc.inLayout()
	}
	if e.way == byRename {
		return true, s.Write(string(text))
	}
	s.rewrites.Add(1)
	defer s.rewrites.Add(1)
	if e.way == byTruncate {
		return true, os.WriteFile(s.File, text, 0o600)
	}
	if !s.layout { // keep the size too
		text = append(text, bytes.Repeat([]byte(" "), max(len(old)-len(text), 0))...)
	}
	return true, s.overwrite(text)
}

func (s *editor) overwrite(text []byte) error {
	link := s.Dir + "/elsewhere/link"
	info, err := os.Stat(s.File)
	if err := errors.Join(err, os.MkdirAll(s.Dir+"/elsewhere", 0o700), os.Link(s.File, link)); err != nil {
		return err
	}
	f, err := os.OpenFile(link, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	time.Sleep(settling)
	_, err = f.Write(text)
	return errors.Join(err, f.Truncate(int64(len(text))), f.Close(), os.Chtimes(link, time.Time{}, info.ModTime()), os.Remove(link))
}

// verify returns the daemon's verdict, by any of its three routes. It asks again
// if the file was bad because a rewrite in place was held up.
func (s *editor) verify(c *rig.Conn, route int, id, secret string) (string, error) {
	prefix := id[:1] // so that an issuer's tokens are accepted too
	text := []string{
		request("GET /v1/auth?prefix="+prefix, "Authorization: Bearer "+id+":"+secret),
		request("GET /v1/envoy/-;prefix="+prefix+"/page", "X-Api-Key: "+id+":"+secret),
		rig.Post("/v1/verify", fmt.Sprintf(`{"id": %q, "secret": %q, "prefix": %q}`, id, secret, prefix)),
	}[route%3]
	for {
		before := s.rewrites.Load()
		reply, err := c.Ask(text)
		said := reply.Header.Get("X-Token-Reason") + reply.Body
		switch {
		case err != nil:
			return "", err
		case reply.Status == 503 && (before%2 == 1 || s.rewrites.Load() != before):
			continue
		case reply.Status == 200 && (reply.Header.Get("X-Token-Id") == id || strings.Contains(said, `"id":"`+id+`"`)):
			return "accepted", nil
		case reply.Status == 401 && strings.Contains(said, "invalid"):
			return "invalid", nil
		case reply.Status == 401 && strings.Contains(said, "disabled"):
			return "disabled", nil
		}
		return "", fmt.Errorf("%s got %v", id, reply)
	}
}
