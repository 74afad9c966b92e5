package admin

import (
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

const docs = "../../../../docs/"

var tokenPattern = regexp.MustCompile(`tkd_\w+`)

// runManual runs a block of the manual on this host's paths, and without sudo.
func (h *host) runManual(part string) string {
	h.T.Helper()
	script := strings.NewReplacer("sudo tokend", h.Binary, "/run/tokend/admin.sock", h.adminSocket).Replace(rig.BlockWith(h.T, docs+"issuing.md", part))
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = h.Dir, h.Command().Env
	out, err := cmd.CombinedOutput()
	if err != nil {
		h.T.Fatalf("%s\n%v: %s", script, err, out)
	}
	return string(out)
}

// newManualHost has the manual's own issuer, in the file issuer.token.
func newManualHost(t *testing.T) *host {
	h := newHost(t)
	h.Must("delete", "shop")
	h.runManual("tokend create shop")
	return h
}

func TestTheManualsRequests(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("the manual's requests need curl")
	}
	h := newManualHost(t)
	process := h.startAdmin()
	if out := h.runManual("api tokens -d"); len(tokenPattern.FindAllString(out, -1)) != 2 || strings.Count(out, `"id":"cust-ada/laptop"`) != 4 {
		t.Errorf("want four replies about the token, two of them with a secret:\n%s", out)
	}
	logLine, _, _ := strings.Cut(rig.BlockWith(t, docs+"issuing.md", "msg=edit"), "uid=")
	if !strings.Contains(process.Log(), logLine) {
		t.Errorf("the log has no %q:\n%s", logLine, process.Log())
	}
}

func TestTheExampleApplication(t *testing.T) {
	h := newManualHost(t)
	h.startAdmin()
	h.StartDaemon()
	binary := filepath.Join(h.Dir, "keys")
	if out, err := exec.Command("go", "build", "-o", binary, docs+"examples/keys").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	address, err := rig.FreePort()
	rig.Must(t, err)
	issuerFile := filepath.Join(h.Dir, "issuer.token")
	h.StartListening("keys", exec.Command(binary, "-listen", address, "-socket", h.Socket, "-admin-socket", h.adminSocket, "-token-file", issuerFile), "tcp", address)

	want := func(status int, line string, form url.Values, headers ...string) string {
		t.Helper()
		method, path, _ := strings.Cut(line, " ")
		r, err := http.NewRequest(method, "http://"+address+path, strings.NewReader(form.Encode()))
		rig.Must(t, err)
		for _, header := range append(headers, "Content-Type: application/x-www-form-urlencoded") {
			name, value, _ := strings.Cut(header, ": ")
			r.Header.Set(name, value)
		}
		resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(r)
		rig.Must(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if err != nil || resp.StatusCode != status {
			t.Fatalf("%s: got %d %s (%v), want %d", line, resp.StatusCode, body, err, status)
		}
		return string(body)
	}
	const ada = "X-Forwarded-User: ada"
	name := url.Values{"name": {"<b>laptop"}}
	want(401, "POST /keys", name)
	want(403, "POST /keys", name, ada, "Sec-Fetch-Site: cross-site")
	key := "Authorization: Bearer " + tokenPattern.FindString(want(200, "POST /keys", name, ada))
	if orders := want(200, "GET /api/orders", nil, key); orders != "the orders of cust-ada\n" {
		t.Errorf("the key opens %q", orders)
	}
	issuer, err := os.ReadFile(issuerFile)
	rig.Must(t, err)
	want(403, "GET /api/orders", nil, "Authorization: Bearer "+strings.TrimSpace(string(issuer)))

	page := want(200, "GET /keys", nil, ada)
	id := url.Values{"id": {regexp.MustCompile(`cust-ada/\w+`).FindString(page)}}
	if !strings.Contains(page, "&lt;b&gt;laptop, last used: not seen") || tokenPattern.MatchString(page) {
		t.Errorf("the page should show the key's name as text, and no secret:\n%s", page)
	}
	for _, other := range []string{"X-Forwarded-User: ad", "X-Forwarded-User: ada/"} {
		if page := want(200, "GET /keys", nil, other); strings.Contains(page, "laptop") {
			t.Errorf("%s sees the key:\n%s", other, page)
		}
		want(404, "POST /keys/revoke", id, other)
	}
	want(200, "GET /api/orders", nil, key)
	want(303, "POST /keys/revoke", id, ada)
	want(401, "GET /api/orders", nil, key)
}
