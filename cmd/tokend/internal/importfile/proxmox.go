package importfile

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
	"github.com/tokend/tokend/shadow/secret"
)

// Proxmox reads Proxmox Backup Server's token.shadow. As there, a token works
// only while both it and its user are listed in user.cfg, enabled and unexpired.
func Proxmox(data []byte, cfg UserCfg) (*Source, error) {
	if bytes.Count(data, []byte(":")) > maxAccounts { // each entry has one
		return nil, errTooMany
	}
	snapshot, err := shadow.Parse(data)
	if err != nil {
		return nil, err
	}
	return cfg.accounts(snapshot)
}

// ApplyUserCfg returns the store that an import of Proxmox's two files would make,
// for serving them in place. Locked entries stay in it, so that they are logged.
func ApplyUserCfg(secrets *shadow.Snapshot, userCfg []byte) (*shadow.Snapshot, error) {
	if len(userCfg) == 0 && secrets.Len() > 0 { // as it is for a moment when it is rewritten in place
		return nil, errors.New("the user.cfg beside it is empty")
	}
	cfg, err := ParseUserCfg(userCfg)
	if err != nil {
		return nil, fmt.Errorf("the user.cfg beside it: %w", err)
	}
	source, err := cfg.accounts(secrets)
	if err != nil {
		return nil, err
	}
	draft := secrets.Draft()
	for _, unsupported := range source.Unsupported {
		if secrets.ByID(unsupported.ID).Fault(time.Now()) == nil {
			_ = draft.Delete(unsupported.ID) // it exists
		}
	}
	for _, a := range source.Accounts {
		a.Current.Hash = a.Hash
		if _, err := draft.Put(a.Token); err != nil {
			return nil, err
		}
	}
	return draft.Snapshot()
}

func (cfg UserCfg) accounts(snapshot *shadow.Snapshot) (*Source, error) {
	if !snapshot.Proxmox() {
		return nil, errors.New("this is tokend's own format, not Proxmox Backup Server's")
	}
	var source Source
	now := time.Now()
	for e := range snapshot.All() {
		if err := shadow.CheckID(e.ID()); err != nil {
			return nil, fmt.Errorf("%s: %w", secret.Quote(e.ID()), err)
		}
		r := record{manage.Account{Token: shadow.Token{ID: e.ID()}}, e.Fault(now)}
		if credential, ok := e.Credential("", now); ok {
			r = hashed(e.ID(), credential.Hash.Text())
			if missing := cfg.apply(&r.Account); missing != "" {
				remark := r.remark("user.cfg does not list " + missing + ", so it counts as disabled")
				source.Warnings = append(source.Warnings, remark)
			}
		}
		source.add(r)
	}
	return &source, nil
}

// apply gives a token the state of its section and of its user's, and says
// which of the two is missing, if either is.
func (cfg UserCfg) apply(a *manage.Account) (missing string) {
	// A user's name may hold a "!", and a token's may not.
	userID := a.ID[:max(0, strings.LastIndexByte(a.ID, '!'))]
	token, user := cfg.sections[header{"token", a.ID}], cfg.sections[header{"user", userID}]
	if user == nil && userID == "root@pam" { // exists without being listed
		user = &section{}
	}
	if token == nil {
		a.Disabled = true
		return "this token"
	}
	a.Comment, a.Expires = token.comment, token.expires
	if user == nil {
		a.Disabled = true
		return "this token's user"
	}
	a.Disabled = token.disabled || user.disabled
	a.Expires = earlierExpiry(token.expires, user.expires)
	return ""
}

// earlierExpiry returns the earlier of two times, of which zero means never.
func earlierExpiry(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
