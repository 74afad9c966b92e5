package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// The recipes run as the manual prints them, against the stand-ins in testdata.
func TestKafkaRecipesImportOnlyCurrentCredentials(t *testing.T) {
	if _, err := exec.LookPath("jq"); err != nil {
		t.Skip("jq is not installed")
	}
	kafka, err := filepath.Abs("testdata/import/kafka")
	if err != nil {
		t.Fatal(err)
	}
	for tool, users := range map[string][]string{
		"kafka-dump-log.sh": {"quiet", "changed", "half", "back"}, // and neither "left" nor "long-gone"
		"kafka-configs.sh":  {"both", "limited"},
	} {
		t.Run(tool, func(t *testing.T) {
			dir := t.TempDir()
			cmd := shellWithTokend(kafka+"/__cluster_metadata-0", dir, []string{"TOOLS=" + kafka + "/bin"}, `PATH=$TOOLS:$PATH; `+recipe(t, tool))
			out, err := cmd.CombinedOutput()
			if err != nil || strings.Count(string(out), "added: ") != len(users) {
				t.Fatalf("want only %q, got %v and\n%s", users, err, out)
			}
			for _, user := range users {
				for secret, want := range map[string]bool{user + "-pass": true, "old-pass": false} {
					if out, err := tokendIn(dir, secret, "verify", user, "--offline").CombinedOutput(); (err == nil) != want {
						t.Errorf("%s with %s: %s", user, secret, out)
					}
				}
			}
		})
	}
}

// recipe returns the shell block of moving-in.md that contains text.
func recipe(t *testing.T, text string) string {
	t.Helper()
	return rig.BlockWith(t, "../../docs/moving-in.md", text)
}

// shellWithTokend runs a command line in dir, with tokend's paths in storeDir.
func shellWithTokend(dir, storeDir string, env []string, command string) *exec.Cmd {
	cmd := exec.Command("/bin/sh", "-c", command)
	cmd.Dir = dir
	cmd.Env = append(scratchEnv(storeDir), "HOME="+storeDir, "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"))
	cmd.Env = append(cmd.Env, env...)
	return cmd
}

func TestKubernetesRecipe(t *testing.T) {
	for _, end := range []string{"\n", "\r\n"} {
		dir := t.TempDir()
		hexKey := strings.Repeat("0123456789abcdef", 4)
		rig.Must(t, os.WriteFile(filepath.Join(dir, "tokens.csv"), []byte(strings.Join([]string{
			hexKey + `,ada,1001,"dev,system:masters"`, sampleKey + "2,bo,1002,dev", "", sampleKey + "3,cy,1003",
		}, end)), 0o600))
		succeed(t, shellWithTokend(dir, dir, nil, recipe(t, "tokens.csv")))
		wantVerdict(t, dir, hexKey, "accepted: ada", "--scope", "dev,system:masters")
		wantVerdict(t, dir, sampleKey+"2", "accepted: bo", "--scope", "dev")
		wantVerdict(t, dir, sampleKey+"3", "refused: scope", "--scope", "dev")
	}
}

// doveadm pw made the sample's hashes.
func TestDovecotUsersKeepTheirPasswordsAndLimits(t *testing.T) {
	dir := t.TempDir()
	succeed(t, tokendIn(dir, "", "import", "testdata/import/dovecot-users", "--from", "dovecot"))
	for user, want := range map[string]string{
		"ada": "accepted", "bo": "accepted", "cy": "accepted", "test": "accepted", "left": "disabled", "scanner": "address",
	} {
		wantVerdict(t, dir, user+"-pass", want, user+"@example.org")
	}
	wantVerdict(t, dir, "scanner-pass", "accepted", "scanner@example.org", "--address", "192.0.2.7")
	wantVerdict(t, dir, "old-pass", "invalid", "bo@example.org")
}

const sampleKey = "Zq3kVb8LwT1xNc6RyH0mJd5GsP9aEu2F"

// wantVerdict checks that what verify prints for a secret contains want.
func wantVerdict(t *testing.T, dir, secret, want string, args ...string) {
	t.Helper()
	out, _ := tokendIn(dir, secret, append([]string{"verify", "--offline"}, args...)...).Output()
	if !strings.Contains(string(out), want) {
		t.Errorf("%s %q: got %q, want %q", secret, args, out, want)
	}
}
