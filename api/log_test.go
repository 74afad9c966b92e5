package api_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/tokend/tokend/api"
	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/shadow/secret"
)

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
	d.Expect(401, auth("wrong"))
	d.Expect(404, request("GET /"))
}

func TestLinesThatDoNotFitAreCounted(t *testing.T) {
	const lines = 60
	d := newDaemon(t)
	reader, writer := io.Pipe()
	defer reader.Close()
	log := slog.New(api.NewLogBuffer(slog.NewTextHandler(writer, nil)))
	d.serveWithLog(log)
	d.Expect(200, request("GET /healthz"))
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

func TestAFloodWithNoCredentialHidesNoOtherRefusal(t *testing.T) {
	d := newDaemon(t)
	off, live, gone := d.Put(shadow.Token{ID: "off", Disabled: true}, ""), d.Create("live"), string(secret.Generate())
	stop := d.serve(api.Config{})
	c := d.Dial(d.Socket)
	for range 20 {
		for range 20 {
			d.ExpectOn(c, 401, request("GET /v1/auth"))
			d.ExpectOn(c, 401, auth("junk"))
		}
		for _, token := range []string{off, forge(live), gone} {
			d.ExpectOn(c, 401, auth(token))
		}
	}
	stop()
	for _, line := range []string{"reason=disabled id=off\n", "reason=invalid id=live\n", "reason=invalid key=" + gone[4:16] + "\n"} {
		if got := strings.Count(d.Log(), line); got != 20 {
			t.Errorf("%q is logged %d times of 20", line, got)
		}
	}
	if !strings.Contains(d.Log(), " reasons.invalid=") {
		t.Errorf("the lines that were left out are not summed up:\n%s", d.Log())
	}
}
