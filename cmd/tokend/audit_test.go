package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestEditsAreLoggedToTheJournal(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	journal, err := net.ListenPacket("unixgram", filepath.Join(dir, "journal"))
	if err != nil {
		t.Fatal(err)
	}
	defer journal.Close()
	run := func(args ...string) string {
		cmd := tokendIn(dir, "", args...)
		cmd.Env = append(cmd.Env, "SUDO_USER=ops\nPRIORITY=0")
		return strings.TrimSpace(succeed(t, cmd))
	}
	token := run("create", "ci", "--scheme", "sha256")
	run("create", "web server", "--scheme", "sha256")
	run("enable", "ci") // changes nothing, and so logs nothing
	run("revoke", "ci", "web server")

	actor := fmt.Sprintf(`uid %d, SUDO_USER ops\nPRIORITY=0`, os.Getuid())
	for _, want := range [][]string{
		{`MESSAGE=edit verb=create ids=["ci"] actor="` + actor + `"`, "TOKEND_VERB=create", "TOKEND_ID=ci", "TOKEND_ACTOR=" + actor},
		{"TOKEND_ID=web server", "SYSLOG_IDENTIFIER=tokend"},
		{"TOKEND_VERB=delete", "TOKEND_ID=ci", "TOKEND_ID=web server"},
	} {
		record := make([]byte, 4096)
		_ = journal.SetReadDeadline(time.Now().Add(time.Minute))
		n, _, err := journal.ReadFrom(record)
		fields := strings.Split(string(record[:n]), "\n")
		missing := slices.ContainsFunc(want, func(field string) bool { return !slices.Contains(fields, field) })
		if err != nil || missing || slices.Contains(fields, "PRIORITY=0") || strings.Contains(string(record), token) {
			t.Errorf("got %q and error %v, want %q", fields, err, want)
		}
	}
}
