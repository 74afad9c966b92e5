package shadow

import (
	"errors"
	"net/netip"
	"strconv"
	"strings"
	"time"
)

const maxRate = 1_000_000_000

var rateUnits = map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": 24 * time.Hour}

// A Rate allows so many requests in a second, a minute, an hour or a day. The
// zero Rate is no limit.
type Rate struct {
	Requests int
	Per      time.Duration
}

// ParseRate parses a rate such as 100/m. The error does not quote it.
func ParseRate(text string) (Rate, error) {
	count, unit, _ := strings.Cut(text, "/")
	n, err := strconv.ParseUint(count, 10, 32)
	if err != nil || n < 1 || n > maxRate || rateUnits[unit] == 0 {
		return Rate{}, errors.New("a rate is 1 to 1000000000 requests followed by /s, /m, /h or /d, such as 100/m")
	}
	return Rate{Requests: int(n), Per: rateUnits[unit]}, nil
}

// IsZero reports whether r is no limit.
func (r Rate) IsZero() bool { return r == Rate{} }

// String returns the form that [ParseRate] reads, or "none" for no limit.
func (r Rate) String() string {
	if r.IsZero() {
		return "none"
	}
	for unit, per := range rateUnits {
		if per == r.Per {
			return strconv.Itoa(r.Requests) + "/" + unit
		}
	}
	return strconv.Itoa(r.Requests) + "/" + r.Per.String()
}

// ParseCIDR parses an address range. A bare address is a range of one, and an
// IPv4-mapped range becomes IPv4. The error does not quote the text.
func ParseCIDR(text string) (netip.Prefix, error) {
	if address, err := netip.ParseAddr(text); err == nil {
		text += "/" + strconv.Itoa(address.BitLen())
	}
	cidr, err := netip.ParsePrefix(text)
	switch {
	case err != nil:
		return netip.Prefix{}, errors.New("not an address or a range, such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::/32")
	case cidr != cidr.Masked():
		return netip.Prefix{}, errors.New("the range has host bits set, so it could mean one address or all of " + cidr.Masked().String() + "; write one or the other")
	case cidr.Addr().Is4In6():
		return netip.PrefixFrom(cidr.Addr().Unmap(), cidr.Bits()-96), nil
	}
	return cidr, nil
}

// DefaultIssuerMax is how many tokens an issuer may have unless it says otherwise.
const DefaultIssuerMax = 10_000

// An Issuer says which tokens its holder may manage through the management API.
type Issuer struct {
	Prefix string   // the start of their ids; not empty
	Scopes []string // the scopes that they may hold
	Max    int      // how many there may be; zero is stored as DefaultIssuerMax
}
