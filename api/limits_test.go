package api_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/api/client"
	"github.com/tokend/tokend/api/usage"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

const day = 24 * time.Hour

func TestAddressOfARequest(t *testing.T) {
	d := newDaemon(t)
	ranges := []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("fe80::/64")}
	token, free := d.Put(shadow.Token{ID: "ci", CIDRs: ranges}, ""), d.Create("free")
	latin := d.Put(shadow.Token{ID: "latin", CIDRs: ranges}, "caf\xe9")
	stop := d.serve(api.Config{ClientAddressHeader: "X-Forwarded-For"})
	const inside, outside = "X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 198.51.100.1"

	for address, status := range map[string]int{
		"192.0.2.7": 200, "::ffff:192.0.2.7": 200, "192.0.2.7:443": 200, "fe80::1": 200, "fe80::1%eth0": 200,
		"198.51.100.1": 403, "": 403, "unix:": 403, "192.0.2.07": 400, "192.0.2.7,198.51.100.1": 400, "example.org": 400,
	} {
		for _, header := range []string{inside, outside} { // a given address replaces the header's
			d.Expect(status, request("GET /v1/auth?address="+address, bearer(token), header))
			d.Expect(status, rig.Post("/v1/verify", fmt.Sprintf(`{"secret": %q, "address": %q}`, token, address), header))
		}
	}
	d.Expect(200, request("GET /v1/auth?address=fe80%3A%3A1%25eth0", bearer(token)))
	d.Expect(200, request("GET /v1/auth?address=", bearer(free)))
	for _, query := range []string{"192.0.2.7&address=192.0.2.7", "192.0.2.7%2C198.51.100.1", "%zz"} {
		d.ExpectProblem(400, `"address"`, request("GET /v1/auth?address="+query, bearer(token)))
	}

	for header, status := range map[string]int{
		inside: 200, outside + ", 192.0.2.1": 200, outside + "\r\n" + inside: 200, "X-Real-Ip: 192.0.2.1": 403,
		outside: 403, inside + ", 198.51.100.1": 403, inside + "\r\n" + outside: 403, inside + ", unknown": 403, inside + ",": 403,
	} {
		d.Expect(status, request("GET /v1/auth", bearer(token), header))
		d.Expect(status, request("GET /v1/envoy/-/?address=192.0.2.1", bearer(token), header))
		d.Expect(status, rig.Post("/v1/verify", `{"secret": "`+token+`"}`, header))
	}

	c := d.client()
	for _, r := range []client.Request{{Secret: token}, {ID: "latin", Secret: latin}} {
		_, err := c.Check(t.Context(), r)
		if refusal, ok := errors.AsType[*client.RefusedError](err); !ok || refusal.Reason != "address" {
			t.Errorf("without an address: %v", err)
		}
		r.Address = ranges[0].Addr()
		_, err = c.Check(t.Context(), r)
		must(t, err)
	}
	// httptest's requests come from 192.0.2.1.
	if w := throughMiddleware(c.RequireWith(client.RequireOptions{Address: client.RemoteAddress}), bearer(token), outside); w.Code != 200 {
		t.Errorf("the middleware with an address: %d", w.Code)
	}
	if w := throughMiddleware(c.Require(), bearer(token), inside); w.Code != 403 {
		t.Errorf("the middleware without one: %d", w.Code)
	}

	stop()
	d.serve(api.Config{})
	if reason := d.Expect(403, request("GET /v1/auth", bearer(token), inside)).Header.Get("X-Token-Reason"); reason != "address" {
		t.Errorf("with no header named, the reason is %q", reason)
	}
}

// askSaslauthd returns the text of the reply, which is empty for a temporary failure.
func (d *daemon) askSaslauthd(socket, login, password, service string) string {
	d.T.Helper()
	c, err := rig.Dial("unix", socket)
	must(d.T, err)
	defer c.Close()
	var text []byte
	for _, field := range []string{login, password, service, ""} {
		text = append(binary.BigEndian.AppendUint16(text, uint16(len(field))), field...)
	}
	must(d.T, c.Send(string(text)))
	reply, err := io.ReadAll(c)
	if err != nil || len(reply) < 2 {
		d.T.Fatalf("got %q, %v", reply, err)
	}
	return string(reply[2:])
}

func TestEveryProtocolSharesOneBucket(t *testing.T) {
	d := newDaemon(t)
	smtp, socket := []string{"smtp"}, d.Dir+"/sasl.sock"
	token := d.Put(shadow.Token{ID: "ci", Scopes: smtp, Rate: shadow.Rate{Requests: 5, Per: day}}, "")
	away := d.Put(shadow.Token{ID: "away", Scopes: smtp, CIDRs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0")}}, "")
	issuer := d.Put(shadow.Token{ID: "app", Scopes: smtp, Issues: &shadow.Issuer{Prefix: "cust-"}}, "")
	stop := d.serve(api.Config{SaslauthdSocket: socket, StateDir: d.StateDir})
	c, began := d.client(), time.Now()

	overHTTP := []func(status int) http.Header{
		func(status int) http.Header { return d.Expect(status, auth(token)).Header },
		func(status int) http.Header {
			return d.Expect(status, request("GET /v1/envoy/-/", bearer(token))).Header
		},
		func(status int) http.Header {
			return d.Expect(status, rig.Post("/v1/verify", `{"secret": "`+token+`"}`)).Header
		},
		func(status int) http.Header {
			w := throughMiddleware(c.Require(), bearer(token))
			if w.Code != status {
				t.Errorf("the middleware answers %d, want %d", w.Code, status)
			}
			return w.Header()
		},
	}
	wantQuota := func(h http.Header, remaining int) {
		t.Helper()
		if h.Get("X-RateLimit-Limit") != "5" || h.Get("X-RateLimit-Remaining") != fmt.Sprint(remaining) {
			t.Errorf("got %v, want %d of 5 remaining", h, remaining)
		}
	}
	wantWait := func(wait time.Duration) {
		t.Helper()
		if wait > day/5 || wait < day/5-time.Since(began) {
			t.Errorf("told to wait %v after %v", wait, time.Since(began))
		}
	}
	for i, ask := range overHTTP {
		wantQuota(ask(200), 4-i)
	}
	for _, want := range [][3]string{{"ci", token, "OK"}, {"ci", token, ""}, {"away", away, "NO address"}, {"app", issuer, "NO scope"}} {
		if got := d.askSaslauthd(socket, want[0], want[1], "smtp"); got != want[2] {
			t.Errorf("saslauthd answers %s with %q, want %q", want[0], got, want[2])
		}
	}
	for _, ask := range overHTTP {
		h := ask(429)
		wantQuota(h, 0)
		seconds, _ := strconv.Atoi(h.Get("Retry-After"))
		wantWait(time.Duration(seconds) * time.Second)
	}
	_, err := c.Verify(t.Context(), "", token)
	limited, ok := errors.AsType[*client.RateError](err)
	if !ok || !errors.Is(err, client.ErrBusy) {
		t.Fatalf("Verify returns %v", err)
	}
	wantWait(limited.RetryAfter)
	if h := d.Expect(401, auth(forge(token))).Header; h.Get("X-RateLimit-Limit") != "" {
		t.Errorf("a wrong secret learns %v", h)
	}
	d.Expect(403, auth(issuer))
	samples, err := d.Metrics()
	must(t, err)
	if rate, address := samples[`tokend_verdicts_total{reason="rate"}`], samples[`tokend_verdicts_total{reason="address"}`]; rate != 6 || address != 1 {
		t.Errorf("the metrics count %v for rate and %v for address", rate, address)
	}

	stop()
	history, err := usage.Reader{Dir: d.StateDir}.History("ci", "ci")
	must(t, err)
	if uses := history.Tokens["ci"].Uses; uses != 5 {
		t.Errorf("%d uses are counted", uses)
	}

	// Neither the bucket nor the cache is lost in a handover.
	var handover bytes.Buffer
	must(t, d.server.WriteHandover(&handover))
	next, err := d.listen(api.Config{})
	must(t, err)
	must(t, next.ReadHandover(&handover))
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	serving.Go(func() { next.Serve(ctx) })
	defer serving.Wait()
	defer cancel()
	d.Costs(0, "a request after the handover", d.Asks(1, 429, token))
}
