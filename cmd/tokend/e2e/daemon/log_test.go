package daemon

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/daemonrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

// addMany adds tokens in one edit, as an import does.
func addMany(d *daemonrig.Daemon, count int) {
	d.T.Helper()
	d.Edit(func(draft *shadow.Draft) error {
		for i := range count {
			credential, err := shadow.NewSHA256Credential(secret.Generate())
			if err == nil {
				_, err = draft.Put(shadow.Token{ID: fmt.Sprint("imported-", i), Scopes: []string{"read"}, Current: credential})
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func TestUnreadStderrDelaysNoVerdictAndNoExit(t *testing.T) {
	t.Parallel() // the exit waits for the log for a while
	d := newDaemon(t)
	token := d.Create("ci")
	unread, stderr, err := os.Pipe()
	must(t, err)
	defer unread.Close()
	cmd := d.Command("serve")
	cmd.Stderr = stderr
	must(t, cmd.Start())
	stderr.Close()
	defer time.AfterFunc(2*time.Minute, func() { cmd.Process.Kill() }).Stop()
	defer cmd.Process.Kill()
	rig.Eventually(d.T, "the socket", func() bool { _, err := d.Ask(request("GET /healthz")); return err == nil })

	addMany(d, 15_000) // their audit lines are several times what a pipe holds
	d.Expect(200, auth(token))
	d.Expect(401, auth("wrong"))
	d.Must("delete", "ci")
	d.Expect(401, auth(token))

	must(t, cmd.Process.Signal(syscall.SIGTERM))
	must(t, cmd.Wait())
	if text, _ := io.ReadAll(unread); strings.Count(string(text), "imported-") >= 15_000 {
		t.Error("the log was never blocked")
	}
}

// By default journald drops what a service logs after 10,000 lines in 30 seconds.
func TestALargeImportLogsEveryIDInFewLines(t *testing.T) {
	const count = 100_000
	d := newDaemon(t)
	p := d.StartDaemon()
	addMany(d, count)
	d.Expect(200, request("GET /readyz"))
	rig.Eventually(d.T, "the last line", func() bool {
		time.Sleep(100 * time.Millisecond)
		return strings.Contains(d.Log(), "imported-99999")
	})
	must(t, p.Stop())
	if got := strings.Count(d.Log(), "imported-"); got != count || strings.Count(d.Log(), "\n") > 1000 {
		t.Errorf("%d of %d are logged, in %d lines", got, count, strings.Count(d.Log(), "\n"))
	}
}

// misplacements are requests with a secret wherever one can be put. It stands for each §.
func misplacements() []string {
	requests := []string{"§\r\n\r\n", "GET /v1/auth §\r\n\r\n", "GET /v1/auth HTTP/1.1\r\nHost: §%\r\n\r\n", "GET /v1/auth HTTP/1.1\r\nAuthorization: Bearer §"}
	for _, line := range []string{
		"§ /v1/verify", "§( /v1/auth", "GET §", "GET /§", "GET http://§@x/", "GET /v1/auth/§", "GET /v1/auth?§", "GET /v1/auth?§=1",
		"GET /v1/auth?token=§", "GET /v1/auth?scope=§", "GET /v1/auth?scope=§!", "GET /v1/auth?scope=%§", "GET /v1/auth?challenge=§",
		"GET /v1/envoy/§/", "GET /v1/envoy/§!/", "GET /v1/envoy/-/§?§", "POST /v1/verify?§", "POST /v1/introspect?§", "POST /v1/tokenreview/§!", "POST /v1/tokenreview/a;§=1",
		"GET /v1/auth?prefix=§", "GET /v1/auth?cost=§", "GET /v1/auth?paid=§", "GET /v1/auth?meta=§", "GET /v1/auth?query=§!%", "POST /v1/cache/§", "GET /metrics?name[]=§&%§",
	} {
		requests = append(requests, request(line, bearer("§")))
	}
	for _, header := range []string{
		"Authorization: §", "Authorization: § §", "Authorization: Basic §", bearer("§"), bearer("ann:§"), bearer("§:§"), bearer("§:"),
		"Authorization: PBSAPIToken=§:%§", "X-Api-Key: §:x", bearer("§") + "\r\nX-Api-Key: §", bearer("§\x00"), "Authorization : §", "§", " §",
		"Content-Length: §", "Transfer-Encoding: §", "Expect: §", "User-Agent: §", "X-Forwarded-For: §", "X-Forwarded-For: fe80::1%§",
		"Cookie: " + strings.Repeat("§", 3000),
	} {
		requests = append(requests, request("GET /v1/auth", header))
	}
	for _, body := range []string{
		`§`, `"§"`, `{"§": 1}`, `{"§": 1, "§": 2}`, `{"secret": "§"`, `{"secret": §}`, `{"secret": "\§"}`, `{"secret": "§"} §`, `{"secret": {"§": 1}}`,
		`{"secret": "§"}`, `{"id": "ann", "secret": "§"}`, `{"id": "§", "secret": "§"}`, `{"secret": "§", "scopes": ["§"]}`,
		`{"secret": "§", "scopes": ["§ "]}`, `{"secret": "§", "scopes": "§"}`,
	} {
		requests = append(requests, request("POST /v1/verify", "Content-Length: 400")+body+strings.Repeat(" ", 400))
	}
	for _, body := range []string{`token=§`, `§`, `token=%§&scope=§`, `{"kind": "§"}`, `{"spec": {"§": §}}`, `{"spec": "§"}`,
		`{"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": "§"}}`} {
		for _, line := range []string{"POST /v1/introspect", "POST /v1/tokenreview/smtp"} {
			requests = append(requests, request(line, "Content-Length: 400")+body+"\n"+strings.Repeat(" ", 400))
		}
	}
	requests = append(requests, request("GET /v1/auth?query=t", "X-Forwarded-Uri: /§?t=§"))
	return append(requests, request("POST /v1/verify", "Transfer-Encoding: chunked")+"§\r\n")
}

func TestNoSecretIsShown(t *testing.T) {
	d := newDaemon(t)
	token := d.Create("ci", "smtp")
	chosen := d.Put(shadow.Token{ID: "ann"}, "Quokka7Lantern9Velvet3Orbit")
	secrets := []string{token, chosen, forge(token), string(secret.Generate()), "Wrong5Marble2Thistle8Canyon"}
	mux := filepath.Join(d.Dir, "mux")

	var shown strings.Builder
	for _, secret := range secrets {
		var attempts [][2]string
		for _, text := range append(misplacements(), request("GET /v1/auth", basic("ann:"+secret)), request("GET /v1/auth", basic(secret+":"))) {
			attempts = append(attempts, [2]string{d.Socket, strings.ReplaceAll(text, "§", secret)})
		}
		for _, text := range []string{secret, counted("ci", secret, "smtp", ""), counted(secret, secret, secret, secret), counted(secret, secret)} {
			attempts = append(attempts, [2]string{mux, text})
		}
		// A new daemon before the log's limit is met, so that no line is left out.
		for len(attempts) > 0 {
			p := d.StartDaemon("--saslauthd-socket", mux, "--client-address-header", "X-Forwarded-For")
			batch := attempts[:min(len(attempts), 25)]
			for _, attempt := range batch {
				shown.WriteString(exchangeAll(t, attempt[0], attempt[1]))
			}
			attempts = attempts[len(batch):]
			shown.WriteString(d.Expect(200, request("GET /metrics")).Body + d.Expect(200, request("GET /v1/status")).Body)
			must(t, p.Stop())
		}
	}

	// The same secrets, pasted into the file.
	p := d.StartDaemon()
	for _, text := range []string{`{"version": 1, "tokens": {"a": {"hash": "§"}, "b": {"hash": "x", "expires": "§"}}}`, `{"version": "§"}`, `{"tokens": §}`} {
		for _, secret := range secrets[:2] {
			must(t, d.Write(strings.ReplaceAll(text, "§", secret)))
			shown.WriteString(d.Expect(200, request("GET /v1/status")).Body)
		}
	}
	d.AwaitLog("bad file")
	must(t, p.Stop())

	state, err := filepath.Glob(d.StateDir + "/*")
	must(t, err)
	for _, path := range state {
		text, err := os.ReadFile(path)
		must(t, err)
		shown.Write(text)
	}
	all := shown.String() + d.Log()
	for _, sign := range []string{"X-Token-Id: ci", "X-Token-Id: ann", "\x02OK", "reason=invalid", "reason=scope", "status=400", "status=431", "entry locked", "CREATE TABLE usage"} {
		if !strings.Contains(all, sign) {
			t.Errorf("nothing that was searched holds %q", sign)
		}
	}
	if strings.Contains(all, "left out") {
		t.Error("some lines were left out of the log")
	}
	for _, text := range secrets {
		if secret.Shaped([]byte(text)) {
			text = text[17:] // the KEY is no secret
		}
		for _, form := range []string{text, base64.StdEncoding.EncodeToString([]byte("ann:" + text))} {
			for i := 0; i+10 <= len(form); i++ { // a library may quote only a part
				if at := strings.Index(all, form[i:i+10]); at >= 0 {
					t.Fatalf("a secret is shown: %q", all[max(at-200, 0):min(at+80, len(all))])
				}
			}
		}
	}
}

func TestAuditTrail(t *testing.T) {
	d := newDaemon(t)
	p := d.StartDaemon("--client-address-header", "X-Forwarded-For")
	caller := fmt.Sprintf("uid=%d pid=%d", os.Geteuid(), os.Getpid())
	logs := func(want string, do func()) {
		t.Helper()
		before := len(d.Log())
		do()
		rig.Eventually(d.T, want, func() bool { return strings.Contains(d.Log()[before:], want+"\n") })
	}
	refusal := func(want string, headers ...string) {
		t.Helper()
		logs("msg=refused "+caller+want, func() { d.Expect(401, request("GET /v1/auth", headers...)) })
	}

	var token string
	logs(`msg="token added" id="my ci" scopes=read`, func() { token = d.Create("my ci", "read") })
	logs(`msg="token changed" id="my ci" fields=disabled scopes=read disabled=true`, func() { d.Must("disable", "my ci") })
	refusal(` reason=disabled id="my ci"`, bearer(token))
	refusal(` reason=invalid id="my ci"`, bearer("my ci:guess"))
	refusal(` reason=invalid`, bearer("not-in-the-store:guess"))
	refusal(` reason=invalid id="my ci" cause="the name is not the token's id"`, basic("admin:"+token))
	unknown := string(secret.Generate())
	refusal(` reason=invalid key=`+unknown[4:16], bearer(unknown))
	refusal(` reason=invalid cause="several credentials"`, bearer(token), "X-Api-Key: other")
	refusal(` reason=invalid cause="malformed credential"`, "Authorization: Basic "+token)
	logs(" client=192.0.2.9 reason=disabled id=\"my ci\"", func() { d.Expect(401, request("GET /v1/auth?address=192.0.2.9", bearer(token))) })
	logs(`msg="token removed" id="my ci"`, func() { d.Must("delete", "my ci") })
	logs(`msg="cache command" command=flush `+caller, func() { d.Expect(200, request("POST /v1/cache/flush")) })
	logs(`msg="bad request" `+caller+" status=404", func() { d.Expect(404, request("GET /")) })

	refusal(` client=192.0.2.1 reason=invalid cause="no credential"`, "x-forwarded-for: 192.0.2.1")
	refusal(` client=192.0.2.3 reason=invalid cause="no credential"`, "X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 192.0.2.2, 192.0.2.3")
	refusal(` client=2001:db8::1 reason=invalid cause="no credential"`, "X-Forwarded-For: [2001:db8::1]:443")
	refusal(` reason=invalid cause="no credential"`, `X-Forwarded-For: 192.0.2.1 id=root`)
	must(t, p.Stop())

	d.StartDaemon()
	refusal(` reason=invalid cause="no credential"`, "X-Forwarded-For: 192.0.2.1")
}

func TestRefusalsAddBoundedLog(t *testing.T) {
	const refusals, batch = 100_000, 100
	d := newDaemon(t)
	began := time.Now()
	p := d.StartDaemon("--log-format", "json")
	c := d.Dial(d.Socket)
	for range refusals / batch {
		must(t, c.Send(strings.Repeat(auth("guess")+request("GET /nowhere"), batch/2)))
		for range batch {
			_, err := c.Receive()
			must(t, err)
		}
	}
	must(t, p.Stop())

	logged, leftOut, lines := 0, 0, 0
	for text := range strings.Lines(d.Log()) {
		var line struct {
			Msg   string
			Count int
		}
		must(t, json.Unmarshal([]byte(text), &line))
		lines, leftOut = lines+1, leftOut+line.Count
		if line.Msg == "refused" || line.Msg == "bad request" {
			logged++
		}
	}
	if logged < 100 || logged+leftOut != refusals {
		t.Errorf("%d are logged and %d counted as left out, of %d", logged, leftOut, refusals)
	}
	if most := 110 + int(4.2*time.Since(began).Seconds()); lines > most {
		t.Errorf("the log has %d lines, want at most %d", lines, most)
	}
}
