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

// logEdit tells the journal who changed which tokens.
func logEdit(verb string, result manage.Result) {
	if len(result.Changed) > 0 {
		logToJournal(append(auditRecords(verb, result.Changed), auditRecords("disable", result.Disabled)...))
	}
}

// logMembership tells the journal who changed a fleet's hosts. detail is key=value pairs.
func logMembership(verb, detail string) {
	logToJournal([]string{auditRecord(strings.ReplaceAll(verb, " ", "-"), detail, nil)})
}

// logToJournal does nothing where there is no journal.
func logToJournal(records []string) {
	socket, named := os.LookupEnv("TOKEND_JOURNAL_SOCKET")
	if !named {
		socket = defaultJournalSocket
	}
	if socket == "" {
		return
	}
	err := sendToJournal(socket, records)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ECONNREFUSED) {
		warn("the edit is stored, but not logged to the journal: " + err.Error())
	}
}

func auditRecords(verb string, ids []string) (records []string) {
	for chunk := range slices.Chunk(ids, idsPerRecord) {
		records = append(records, auditRecord(verb, fmt.Sprintf("ids=%q", chunk), chunk))
	}
	return records
}

// auditRecord returns a record in the journal's native protocol. No value holds a
// line end, so no id can add a field. TOKEND_ID is repeated for each id, which
// lets journalctl find a token's history.
func auditRecord(verb, detail string, ids []string) string {
	actor := "uid " + strconv.Itoa(os.Getuid())
	if user := os.Getenv("SUDO_USER"); user != "" {
		actor += ", SUDO_USER " + user
	}
	var record strings.Builder
	field := func(name, value string) { fmt.Fprintf(&record, "%s=%s\n", name, printable(value)) }
	field("MESSAGE", fmt.Sprintf("edit verb=%s %s actor=%q", verb, detail, actor))
	field("PRIORITY", "5")
	field("SYSLOG_IDENTIFIER", "tokend")
	field("TOKEND_VERB", verb)
	field("TOKEND_ACTOR", actor)
	for _, id := range ids {
		field("TOKEND_ID", id)
	}
	return record.String()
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
