package proof

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const (
	// quick is half the daemon's timeout, so a refusal that merely timed out is too slow.
	quick = 5 * time.Second
	// smallMiB is less than any of the files or hashes that must be refused would take.
	smallMiB = 200
)

// capped makes the kernel refuse cmd more memory than that.
func capped(cmd *exec.Cmd, mib int) *exec.Cmd { return limited(cmd, "-d", mib<<10) }

// A cappedSandbox is one whose daemon and verbs run under a cap on memory.
type cappedSandbox struct {
	*rig.Host
	t     *testing.T
	token string
}

func newCappedSandbox(t *testing.T) cappedSandbox {
	box := newHost(t)
	token := box.Must("create", "ci", "--scheme", "sha256")
	serve(t, box, capped(box.Command("serve"), smallMiB))
	return cappedSandbox{box, t, token}
}

func (p cappedSandbox) answers(status int, says, text string) {
	p.t.Helper()
	began := time.Now()
	reply, err := p.Ask(text)
	if took := time.Since(began); err != nil || reply.Status != status || !strings.Contains(reply.Body, says) || took > quick {
		p.t.Errorf("%.60q (%d bytes): got %d %q, %v after %v; want %d %q", text, len(text), reply.Status, reply.Body, err, took, status, says)
	}
}

func (p cappedSandbox) exits(code int, says, stdin string, args ...string) {
	p.t.Helper()
	var out bytes.Buffer
	cmd := capped(p.Command(args...), smallMiB)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &out, &out
	must(p.t, cmd.Start())
	defer time.AfterFunc(quick, func() { cmd.Process.Kill() }).Stop()
	if err := cmd.Wait(); exitCode(err) != code || !strings.Contains(out.String(), says) {
		p.t.Errorf("%.60q: %v: %.500s; want status %d and %q", args, err, &out, code, says)
	}
}

func (p cappedSandbox) hashes() float64 { return p.MustMetrics()["tokend_hashes_total"] }

func TestLimitOnHeaders(t *testing.T) {
	p := newCappedSandbox(t)
	sized := func(size int) string {
		return auth(p.token, "Cookie: "+strings.Repeat("c", size-len(auth(p.token, "Cookie: "))))
	}
	p.answers(200, "", sized(64<<10))
	p.answers(431, "64 KiB", sized(64<<10+1))
	p.answers(431, "64 KiB", sized(8<<20))
	p.answers(431, "64 KiB", "GET /v1/auth?"+strings.Repeat("q", 64<<10)) // and never ends
	p.answers(431, "1,024", auth(p.token, strings.Repeat("a:\r\n", 10_000)+"b:"))
}

func TestLimitOnBodies(t *testing.T) {
	p := newCappedSandbox(t)
	sized := func(size int) string {
		body := `{"secret": "` + p.token + `"}`
		return body + strings.Repeat(" ", size-len(body))
	}
	chunked := func(size int) string {
		return request("POST /v1/verify", "Transfer-Encoding: chunked") + fmt.Sprintf("%x\r\n%s\r\n1\r\n \r\n0\r\n\r\n", size-1, sized(size-1))
	}
	p.answers(200, "", rig.Post("/v1/verify", sized(64<<10)))
	p.answers(200, "", chunked(64<<10))
	for _, text := range []string{
		rig.Post("/v1/verify", sized(64<<10+1)), chunked(64<<10 + 1), rig.Post("/v1/verify", sized(8<<20)),
		request("POST /v1/verify", "Content-Length: 1000000000000"),
		request("POST /v1/verify", "Content-Length: 65537", "Expect: 100-continue"),
		request("POST /v1/verify", "Transfer-Encoding: chunked") + "fffffffff\r\n",
	} {
		p.answers(413, "64 KiB", text)
	}
}

func TestLimitOnTheFile(t *testing.T) {
	p := newCappedSandbox(t)
	info, err := os.Stat(p.File)
	must(t, err)
	must(t, os.Truncate(p.File, 512<<20+1))
	p.answers(503, "", auth(p.token))
	p.answers(200, "512 MiB", request("GET /v1/status"))
	p.exits(1, "512 MiB", "", "check")
	p.exits(3, "512 MiB", "", "list")
	p.exits(3, "512 MiB", "", "delete", "ci")
	must(t, os.Truncate(p.File, info.Size()))
	p.answers(200, "", auth(p.token))
}

func TestLimitsOnNames(t *testing.T) {
	p := newCappedSandbox(t)
	id, scope, secret := strings.Repeat("i", 255), strings.Repeat("s", 128), strings.Repeat("p", 1024)
	p.exits(0, "", secret, "create", id, "--scope", scope, "--secret-stdin", "--argon2-memory=8")
	p.exits(1, "255", "", "create", id+"i")
	p.exits(1, "128", "", "create", "x", "--scope", scope+"s")
	p.exits(1, "1024", secret+"p", "create", "x", "--secret-stdin")
	p.exits(1, "1024", strings.Repeat("p", 16<<20), "create", "x", "--secret-stdin")

	credential := "X-Api-Key: " + id + ":" + secret
	p.answers(200, "", request("GET /v1/auth?scope="+scope, credential))
	p.answers(401, "", auth(id+"i:"+secret))
	before := p.hashes()
	p.answers(400, "128", request("GET /v1/auth?scope="+scope+"s", credential))
	p.answers(400, "128", request("GET /v1/envoy/"+scope+"s/", credential))
	p.answers(400, "128", rig.Post("/v1/verify", `{"secret": "x", "scopes": ["`+scope+`s"]}`))
	p.answers(401, "", auth(id+":"+secret+"p"))
	p.answers(401, "", auth(id+":"+strings.Repeat("p", 60_000)))
	if p.hashes() != before {
		t.Error("something over a limit was hashed")
	}

	const hello = `"hash": "{SHA}qvTGHdzF6KLavt4PO0gs2a6pQ00="`
	must(t, p.Write(`{"version": 1, "tokens": {"ok": {`+hello+`}, "`+id+`i": {`+hello+`}, "wide": {`+hello+`, "scopes": ["`+scope+`s"]}}}`))
	p.answers(200, "", auth("ok:hello"))
	p.answers(401, "", auth(id+"i:hello"))
	p.answers(401, "", auth("wide:hello"))
}

func TestCostCeilings(t *testing.T) {
	p := newCappedSandbox(t)
	const argon2 = "$c2FsdHNhbHRzYWx0c2FsdA$AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
	dots, key := func(n int) string { return strings.Repeat(".", n) }, strings.Repeat("A", 43)+"="
	at, over := document{1, map[string]entry{}}, document{1, map[string]entry{}}
	for i, c := range []struct{ form, at, over string }{
		{"$argon2id$v=19$m=%s,t=1,p=1" + argon2, "262144", "262145"},
		{"$argon2i$v=19$m=%s,t=1,p=1" + argon2, "262144", "4294967295"},
		{"$argon2id$v=19$m=8,t=%s,p=1" + argon2, "256", "257"},
		{"$argon2id$v=19$m=262144,t=%s,p=1" + argon2, "16", "17"},
		{"$argon2id$v=19$m=1024,t=1,p=%s" + argon2, "64", "65"},
		{"$y$j%sT$" + dots(22) + "$" + dots(43), "D", "E"},
		{"$2y$%s$" + dots(53), "17", "18"},
		{"$5$rounds=%s$salt$" + dots(43), "1000000", "1000001"},
		{"$6$rounds=%s$salt$" + dots(86), "1000000", "999999999"},
		{"SCRAM-SHA-256$%s:c2FsdHNhbHRzYWx0c2FsdA==$" + key + ":" + key, "1000000", "1000001"},
	} {
		at.Tokens[fmt.Sprint(i)], over.Tokens[fmt.Sprint(i)] = entry{Hash: fmt.Sprintf(c.form, c.at)}, entry{Hash: fmt.Sprintf(c.form, c.over)}
	}
	write := func(doc document) {
		text, err := json.Marshal(doc)
		must(t, err)
		must(t, p.Write(string(text)))
	}

	write(at)
	p.exits(0, "", "", "check")
	write(over)
	p.exits(1, "ceiling", "", "check")
	for id := range over.Tokens {
		p.answers(401, "", auth(id+":secret"))
	}
	if locked := p.MustMetrics()["tokend_tokens_locked"]; int(locked) != len(over.Tokens) || p.hashes() != 0 {
		t.Errorf("%v of %d entries are locked, and %v hashes were made", locked, len(over.Tokens), p.hashes())
	}
	p.exits(2, "ceiling", "", "create", "x", "--argon2-memory=262145")
}
