package main

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/tokend/tokend/shadow/manage"
)

const (
	defaultJournalSocket = "/run/systemd/journal/socket"
	journalTimeout       = 2 * time.Second
	// idsPerRecord keeps a record of the longest ids within one datagram.
	idsPerRecord = 100
)

// logEdit tells the journal, where there is one, who changed which tokens.
func logEdit(verb string, result manage.Result) {
	socket, named := os.LookupEnv("TOKEND_JOURNAL_SOCKET")
	if !named {
		socket = defaultJournalSocket
	}
	if socket == "" || len(result.Changed) == 0 {
		return
	}
	err := sendToJournal(socket, append(auditRecords(verb, result.Changed), auditRecords("disable", result.Disabled)...))
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED) {
		warn("the edit is stored, but not logged to the journal: " + err.Error())
	}
}

// auditRecords returns records in the journal's native protocol. No value holds a
// line end, so no id can add a field. TOKEND_ID is repeated for each id, which
// lets journalctl find a token's history.
func auditRecords(verb string, ids []string) (records []string) {
	actor := "uid " + strconv.Itoa(os.Getuid())
	if user := os.Getenv("SUDO_USER"); user != "" {
		actor += ", SUDO_USER " + user
	}
	for chunk := range slices.Chunk(ids, idsPerRecord) {
		var record strings.Builder
		field := func(name, value string) { fmt.Fprintf(&record, "%s=%s\n", name, printable(value)) }
		field("MESSAGE", fmt.Sprintf("edit verb=%s ids=%q actor=%q", verb, chunk, actor))
		field("PRIORITY", "5")
		field("SYSLOG_IDENTIFIER", "tokend")
		field("TOKEND_VERB", verb)
		field("TOKEND_ACTOR", actor)
		for _, id := range chunk {
			field("TOKEND_ID", id)
		}
		records = append(records, record.String())
	}
	return records
}

func sendToJournal(socket string, records []string) error {
	conn, err := net.Dial("unixgram", socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, record := range records {
		if err := conn.SetWriteDeadline(time.Now().Add(journalTimeout)); err != nil {
			return err
		}
		if _, err := conn.Write([]byte(record)); err != nil {
			return err
		}
	}
	return nil
}
