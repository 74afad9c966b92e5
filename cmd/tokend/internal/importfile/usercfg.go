package importfile

import (
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/manage"
)

// idForms are Proxmox's own. They are enforced because a section under a mistyped
// id would be ignored, and root@pam is enabled unless its section says otherwise.
var idForms = map[string]*regexp.Regexp{
	"user":  regexp.MustCompile(`^[^\s\pZ]+@[\w.-]+$`),
	"token": regexp.MustCompile(`^[^\s\pZ]+@[\w.-]+![\w.-]+$`),
}

// A UserCfg holds the state of Proxmox Backup Server's users and tokens.
type UserCfg struct {
	sections map[header]*section
}

// Empty reports whether the file lists no user and no token.
func (cfg UserCfg) Empty() bool { return len(cfg.sections) == 0 }

type header struct{ kind, id string }

type section struct {
	comment  string
	expires  time.Time
	disabled bool
}

// ParseUserCfg reads a user.cfg: "user: ID" and "token: ID" headers, each
// followed by its properties. Like Proxmox, it refuses a property that is
// unknown or repeated, since a mistyped "enable" would leave a token live.
func ParseUserCfg(data []byte) (UserCfg, error) {
	var (
		cfg     = UserCfg{sections: make(map[header]*section)}
		current *section
		seen    []string
	)
	err := eachLine(data, func(_ int, line string) error {
		line, commented := strings.CutPrefix(line, "#")
		h, isHeader := parseHeader(line)
		switch {
		case commented && isHeader:
			current = nil // or its properties would apply to the previous section
		case commented:
		case isHeader:
			current, seen = &section{}, seen[:0]
			return cfg.add(h, current)
		case current == nil:
			return errors.New(`expected "user: ID" or "token: ID"`)
		default:
			name, value := cutWord(line)
			if slices.Contains(seen, name) {
				return errors.New("this property is given twice in one section")
			}
			seen = append(seen, name)
			return current.set(name, value)
		}
		return nil
	})
	return cfg, err
}

func parseHeader(line string) (header, bool) {
	kind, id, found := strings.Cut(line, ":")
	h := header{strings.TrimSpace(kind), strings.TrimSpace(id)}
	return h, found && idForms[h.kind] != nil
}

func (cfg UserCfg) add(h header, s *section) error {
	switch {
	case strings.Contains(h.id, ":"):
		return errors.New("this looks like Proxmox VE's user.cfg; only Proxmox Backup Server's can be read")
	case !idForms[h.kind].MatchString(h.id):
		return errors.New(`not of the form "user: NAME@REALM" or "token: NAME@REALM!TOKEN"`)
	case cfg.sections[h] != nil:
		return errors.New("this section is in the file twice")
	case len(cfg.sections) == maxAccounts:
		return errTooMany
	}
	cfg.sections[h] = s
	return shadow.CheckID(h.id)
}

func (s *section) set(name, value string) error {
	switch name {
	case "enable":
		switch strings.ToLower(value) {
		case "true", "1", "yes", "on":
		case "false", "0", "no", "off":
			s.disabled = true
		default:
			return errors.New("enable must be true or false")
		}
	case "expire":
		seconds, err := strconv.ParseInt(value, 10, 64)
		if seconds != 0 {
			s.expires = time.Unix(seconds, 0).UTC()
		}
		if err != nil || seconds != 0 && manage.CheckTime(s.expires) != nil {
			return errors.New("expire must be a time in seconds since 1970, or 0 for never")
		}
	case "comment":
		return setComment(&s.comment, value)
	case "firstname", "lastname", "email":
	default:
		return errors.New("expected a section's header, or one of the properties enable, expire, comment, firstname, " +
			"lastname and email")
	}
	return nil
}
