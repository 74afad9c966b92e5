package daemon

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// addMany adds tokens in one edit, as an import does.
func (d *daemon) addMany(count int) {
	d.T.Helper()
	d.edit(func(draft *shadow.Draft) error {
		for i := range count {
			credential, err := shadow.NewSHA256Credential(shadow.GenerateToken())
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
	token := d.create("ci")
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

	d.addMany(3000) // their audit lines are several times what a pipe holds
	d.want(200, auth(token))
	d.want(401, auth("wrong"))
	d.Must("delete", "ci")
	d.want(401, auth(token))

	must(t, cmd.Process.Signal(syscall.SIGTERM))
	must(t, cmd.Wait())
	if text, _ := io.ReadAll(unread); strings.Count(string(text), "token added") >= 3000 {
		t.Error("the log was never blocked")
	}
}

func TestALargeImportLosesNoAuditLine(t *testing.T) {
	const count = 100_000
	d := newDaemon(t)
	p := d.StartDaemon()
	d.addMany(count)
	d.want(200, request("GET /readyz"))
	rig.Eventually(d.T, "the last line", func() bool {
		time.Sleep(100 * time.Millisecond)
		return strings.Contains(d.log(), "id=imported-99999 ")
	})
	must(t, p.Stop())
	if got := strings.Count(d.log(), `msg="token added"`); got != count {
		t.Errorf("%d of %d are logged", got, count)
	}
}

// serveWithLog serves in this process, with a logger that the store does not share.
func (d *daemon) serveWithLog(log *slog.Logger) {
	store, err := shadow.Open(d.File, shadow.Options{})
	must(d.T, err)
	server, err := api.Listen(store, api.Config{Socket: d.Socket, Logger: log})
	must(d.T, err)
	served := make(chan error)
	go func() { served <- server.Serve(d.T.Context()) }()
	d.T.Cleanup(func() {
		must(d.T, <-served)
		store.Close()
	})
}

func TestAProgramsBlockedLoggerDelaysNoVerdict(t *testing.T) {
	d := newDaemon(t)
	unread, log := io.Pipe()
	defer unread.Close()
	d.serveWithLog(slog.New(slog.NewTextHandler(log, nil)))
	d.want(401, auth("wrong"))
	d.want(404, request("GET /"))
}

func TestLinesThatDoNotFitAreCounted(t *testing.T) {
	const lines = 60
	d := newDaemon(t)
	reader, writer := io.Pipe()
	defer reader.Close()
	log := slog.New(api.NewLogBuffer(slog.NewTextHandler(writer, nil)))
	d.serveWithLog(log)
	d.want(200, request("GET /healthz"))
	large := strings.Repeat("x", 1<<20)
	for i := range lines {
		log.With("program", "test").Info("large", "n", i, "text", large)
	}
	samples, err := d.Metrics()
	must(t, err)
	dropped := int(samples["tokend_log_lines_dropped_total"])
	if dropped == 0 || dropped == lines {
		t.Fatalf("%d of %d lines are counted as dropped", dropped, lines)
	}

	written := 0
	for text := bufio.NewReader(reader); ; {
		line, err := text.ReadString('\n')
		must(t, err)
		if strings.Contains(line, fmt.Sprintf("msg=large program=test n=%d ", written)) {
			written++
		} else if strings.Contains(line, "log lines dropped") {
			if written+dropped != lines || !strings.HasSuffix(line, fmt.Sprintf(" count=%d\n", dropped)) {
				t.Errorf("after %d lines in order and %d dropped: %s", written, dropped, line)
			}
			return
		}
	}
}
