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
