package main

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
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

// systemd names its own stream in JOURNAL_STREAM. Here that is a file.
func TestLinesForTheJournalHaveAPriority(t *testing.T) {
	t.Parallel()
	for _, test := range []struct{ command, want string }{
		{"serve --socket missing/sock", `^<6>time=.* msg=starting.*\n(<\d>.*\n)*<3>tokend: .*\n<3>hint: .*\n$`},
		{"admin --admin-socket missing/sock --log-format json", `^<6>{.*"starting".*\n<4>{.*503.*\n(<3>.*\n)+$`},
		{"sync --metrics-listen nowhere", `^<6>time=.*\n<3>tokend: .*\n$`},
		{"create oauth2", `^<4>tokend: warning: .*\n$`},
	} {
		for _, isJournal := range []bool{true, false} {
			dir := t.TempDir()
			stream, err := os.Create(filepath.Join(dir, "stderr"))
			rig.Must(t, err)
			defer stream.Close()
			var stat syscall.Stat_t
			rig.Must(t, syscall.Fstat(int(stream.Fd()), &stat))
			if !isJournal {
				stat.Ino++ // as when a service's script redirects tokend's stderr
			}
			cmd := tokendIn(dir, "", strings.Fields(test.command)...)
			cmd.Dir, cmd.Stderr = dir, stream
			cmd.Env = append(cmd.Env, fmt.Sprintf("JOURNAL_STREAM=%d:%d", stat.Dev, stat.Ino))
			_ = cmd.Run() // most of these fail
			text, err := os.ReadFile(stream.Name())
			rig.Must(t, err)
			if regexp.MustCompile(test.want).Match(text) != isJournal || bytes.HasPrefix(text, []byte("<")) != isJournal {
				t.Errorf("%s, to the journal: %t, wrote\n%s", test.command, isJournal, text)
			}
		}
	}
}
