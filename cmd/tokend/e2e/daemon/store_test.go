package daemon

import (
	"crypto/sha1"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

func TestColdStartWithDefaultTokensRefusesNone(t *testing.T) {
	const tokens, atOnce = 1000, 500
	h := rig.NewHost(t)
	h.Must("create", "made-here")
	requests := make([]string, tokens)
	rig.Must(t, shadow.Edit(t.Context(), h.File, func(d *shadow.Draft) error {
		for i := range requests {
			token := secret.Generate()
			requests[i] = rig.Request("GET /v1/auth", "Authorization: Bearer "+string(token))
			credential, err := shadow.NewCredential(token, shadow.Cost{})
			rig.Must(t, err)
			_, err = d.Put(shadow.Token{ID: fmt.Sprint("t", i), Current: credential})
			rig.Must(t, err)
		}
		return nil
	}))
	h.MustWith("a chosen secret", "create", "chosen", "--secret-stdin")
	stored, err := os.ReadFile(h.File)
	rig.Must(t, err)
	if cheap, slow := strings.Count(string(stored), "$m=64,t=1,p=1$"), strings.Count(string(stored), "$m=19456,t=2,"); cheap != tokens+1 || slow != 1 {
		t.Fatalf("%d hashes are cheap and %d are slow", cheap, slow)
	}
	if report := h.Must("check"); strings.Contains(report, "weak") {
		t.Errorf("check says\n%s", report)
	}

	h.StartDaemon()
	conns := make([]*rig.Conn, atOnce)
	for i := range conns {
		conns[i] = h.Dial(h.Socket)
	}
	for ; len(requests) > 0; requests = requests[atOnce:] {
		for i, conn := range conns {
			rig.Must(t, conn.Send(requests[i]))
		}
		for _, conn := range conns {
			if reply, err := conn.Receive(); err != nil || reply.Status != http.StatusOK {
				t.Fatalf("got %v, %v", reply, err)
			}
		}
	}
}

// A proxmoxPair is a daemon that serves Proxmox's files in place, and one that serves their import.
type proxmoxPair struct{ inPlace, imported *rig.Host }

// agree puts the two files in place, and returns the verdicts on which both daemons then agree.
func (p proxmoxPair) agree(t *testing.T, hashFile, userCfg string, secrets map[string]string) map[string]string {
	t.Helper()
	dir := filepath.Dir(p.inPlace.File)
	for path, text := range map[string]string{p.inPlace.File: hashFile, dir + "/user.cfg": userCfg} {
		if old, _ := os.ReadFile(path); string(old) != text { // so that either file also changes alone
			rig.Must(t, os.WriteFile(path, []byte(text), 0o640))
		}
	}
	verdicts := proxmoxVerdicts(t, p.inPlace, secrets)

	fresh := filepath.Join(t.TempDir(), "token.shadow")
	p.imported.Must("import", p.inPlace.File, "--from", "proxmox", "--skip-unsupported", "--file", fresh)
	text, err := os.ReadFile(fresh)
	rig.Must(t, err)
	rig.Must(t, p.imported.Write(string(text)))
	if want := proxmoxVerdicts(t, p.imported, secrets); !maps.Equal(verdicts, want) {
		t.Fatalf("in place: %v\nimported: %v\n%s\n%s", verdicts, want, hashFile, userCfg)
	}
	return verdicts
}

func proxmoxVerdicts(t *testing.T, h *rig.Host, secrets map[string]string) map[string]string {
	verdicts := make(map[string]string)
	for id, secret := range secrets {
		reply, err := h.Ask(rig.Request("GET /v1/auth", "Authorization: PBSAPIToken="+id+":"+secret))
		rig.Must(t, err)
		verdicts[id] = fmt.Sprint(reply.Status, reply.Header.Get("X-Token-Reason"), reply.Header.Get("X-Token-Expires"))
	}
	return verdicts
}

func TestProxmoxInPlaceAgreesWithItsImport(t *testing.T) {
	p := proxmoxPair{rig.NewHost(t), rig.NewHost(t)}
	p.inPlace.StartDaemon("--proxmox")
	p.imported.StartDaemon()
	read := func(name string) string {
		data, err := os.ReadFile("../../testdata/" + name)
		rig.Must(t, err)
		return string(data)
	}
	secrets := make(map[string]string)
	asked := regexp.MustCompile(`input '(.*)'\nstdin input\n.*tokend verify '(.*@.*!.*)'`)
	for _, match := range asked.FindAllStringSubmatch(read("script/import.txtar"), -1) {
		if secrets[match[2]] == "" {
			secrets[match[2]] = match[1]
		}
	}
	verdicts := p.agree(t, read("import/proxmox-backup/token.shadow"), read("import/proxmox-backup/user.cfg"), secrets)
	if len(verdicts) != 7 || !strings.Contains(verdicts["left@pbs!laptop"], "disabled") {
		t.Errorf("the sample gives %v", verdicts)
	}

	random, seen := rand.New(rand.NewPCG(1, 2)), ""
	pick := func(texts ...string) string { return texts[random.IntN(len(texts))] }
	section := func(header string) string {
		state := pick("", "", "\tenable true\n", "\tenable 0\n") + pick("", "\texpire 0\n", "\texpire 1700000000\n", "\texpire 4102444800\n")
		return pick("", header+"\n"+state+"\n", header+"\n"+state+"\n", header+"\n\n")
	}
	sum := sha1.Sum([]byte("right"))
	right := "{SHA}" + base64.StdEncoding.EncodeToString(sum[:])
	var hashFile, userCfg string
	clear(secrets)
	for round := range 30 {
		hashes, cfg := map[string]string{"spare@pbs!t": right}, "user: spare@pbs\n\n"
		for _, user := range []string{"root@pam", "a@pbs", "b!c@ldap"} {
			cfg += section("user: " + user)
			for _, id := range []string{user + "!x", user + "!y"} {
				cfg += section("token: " + id)
				secrets[id], hashes[id] = "right", pick(right, right, right, "rqXexS6ZhobKA", "$foreign-sha256$"+strings.Repeat("0", 64))
			}
		}
		if round == 0 || round%2 == 1 {
			text, err := json.Marshal(hashes)
			rig.Must(t, err)
			hashFile = string(text)
		}
		if round%2 == 0 {
			userCfg = cfg
		}
		seen += fmt.Sprint(p.agree(t, hashFile, userCfg, secrets))
	}
	for _, verdict := range []string{"200", "invalid", "disabled", "expired"} {
		if !strings.Contains(seen, verdict) {
			t.Errorf("no variation gave %s", verdict)
		}
	}

	cfgPath := filepath.Dir(p.inPlace.File) + "/user.cfg"
	for _, bad := range []string{"token: a@pbs!x\n\tenabel 0\n", ""} {
		rig.Must(t, os.WriteFile(cfgPath, []byte(bad), 0o640))
		p.inPlace.WantVerdict("a@pbs!x:right", http.StatusServiceUnavailable)
	}
	rig.Must(t, os.Remove(cfgPath))
	p.inPlace.WantVerdict("a@pbs!x:right", http.StatusServiceUnavailable)
}

// A reload parses only the lines that differ, so a recipe that keeps all others cannot stall the daemon.
func TestManualsJqRecipeChangesOneLine(t *testing.T) {
	if _, err := exec.LookPath("jq"); err != nil {
		t.Skip(err)
	}
	h := rig.NewHost(t)
	h.Must("create", "ci", "--meta", `{"floor": 3}`)
	h.Must("create", "other", "--meta", `{"account": 12345678901234567891}`)
	before, err := os.ReadFile(h.File)
	rig.Must(t, err)
	script := exec.Command("sh", "-ec", rig.BlockWith(t, "../../../../docs/file-format.md", "jq "))
	script.Env = append(h.Command().Env, "PATH="+filepath.Dir(h.Binary)+":"+os.Getenv("PATH"))
	if output, err := script.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	want := strings.Replace(string(before), `{"floor": 3}`, `{"floor": 3, "team": "build"}`, 1)
	if after, _ := os.ReadFile(h.File); string(after) != want {
		t.Errorf("the store holds\n%s\nwant\n%s", after, want)
	}
}
