//go:build integration

package integration

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// getFrom sends a GET from the loopback address ip.
func (s *stack) getFrom(ip, target string, headers ...string) response {
	s.T.Helper()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(ip)}}
	conn, err := dialer.Dial("tcp", s.proxy.address)
	must(s.T, err)
	defer conn.Close()
	must(s.T, conn.SetDeadline(time.Now().Add(timeout)))
	return roundTrip(s.T, conn, "GET", target, "", headers...)
}

func TestClientCannotChooseItsAddress(t *testing.T) {
	// Neither is 127.0.0.1, the proxy's own address.
	const inside, outside = "127.0.0.2", "127.0.0.3"
	through(t, allConfigs, func(t *testing.T, s *stack) {
		office := bearer(s.Must("create", "office", "--scope", "admin", "--cidr", inside, "--scheme", "sha256"))
		for _, path := range []string{"/", "/admin"} {
			s.wantForwarded(s.getFrom(inside, path, office), "office", "admin")
			s.wantForwarded(s.getFrom(inside, path+"?address="+outside, office, "X-Forwarded-For: "+outside), "office",
				"admin")

			for _, query := range []string{"", "?address=" + inside, "?&address=" + inside} {
				for _, forged := range [][]string{
					nil,
					{"X-Forwarded-For: " + inside},
					{"X-Forwarded-For: " + outside + ", " + inside},
					{"X-Forwarded-For: " + inside, "X-Forwarded-For: " + inside},
					{"X-Forwarded-For: " + inside, "Connection: X-Forwarded-For"},
					{"X_Forwarded_For: " + inside, "X-Real-Ip: " + inside, "Forwarded: for=" + inside},
					{"User-Agent: git/2&address=" + inside},
				} {
					s.wantRefused(s.getFrom(outside, path+query, append(forged, office)...), 403, "address")
				}
			}
		}
		rig.Eventually(t, "the daemon logs the client's address", func() bool {
			return strings.Contains(s.daemon.Log(), "client="+outside)
		})
		if log := s.daemon.Log(); strings.Contains(log, "client="+inside) {
			t.Errorf("the daemon logged a forged address:\n%s", log)
		}
	})
}

// wantLimit checks a reply's limit headers, which are absent if the lists are empty.
func (r response) wantLimit(t *testing.T, limit, remaining []string) {
	t.Helper()
	if !slices.Equal(r.header.Values("X-RateLimit-Limit"), limit) ||
		!slices.Equal(r.header.Values("X-RateLimit-Remaining"), remaining) ||
		len(r.header.Values("X-RateLimit-Reset")) != len(limit) {
		t.Errorf("want the limit %q with %q remaining, got a %d with %v", limit, remaining, r.status, r.header)
	}
}

func TestClientSeesItsRate(t *testing.T) {
	through(t, allConfigs, func(t *testing.T, s *stack) {
		metered := bearer(s.Must("create", "metered", "--scope", "admin", "--rate", "2/h", "--scheme", "sha256"))
		start := time.Now()
		for i, path := range []string{"/", "/admin"} {
			r := s.proxy.get(t, path, metered)
			v := s.wantForwarded(r, "metered", "admin")
			// Traefik cannot copy tokend's headers to the reply, so the service gets them.
			if s.config.program == "traefik" {
				r.header = v.header
			}
			r.wantLimit(t, []string{"2"}, []string{strconv.Itoa(1 - i)})
		}

		r := s.wantRefused(s.proxy.get(t, "/", metered), 429, "rate")
		r.wantLimit(t, []string{"2"}, []string{"0"})
		// The bucket gains one request half an hour after the first was spent.
		wait, err := time.ParseDuration(strings.Join(r.header.Values("Retry-After"), ",") + "s")
		if err != nil || wait > 30*time.Minute || wait < 30*time.Minute-time.Since(start) {
			t.Errorf("Retry-After is %q", r.header.Values("Retry-After"))
		}

		r = s.proxy.get(t, "/", bearer(s.plain))
		s.wantForwarded(r, "plain", "-")
		r.wantLimit(t, nil, nil)
	})
}
