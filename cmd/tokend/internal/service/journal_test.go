package service

import (
	"slices"
	"strings"
	"testing"
)

// By default journald takes 10,000 records in 30 seconds, each of up to 1,024 fields.
func TestALargeEditIsLoggedInRecordsThatFit(t *testing.T) {
	for _, ids := range [][]string{
		slices.Repeat([]string{strings.Repeat("\u200b", 85)}, 1001), // as long as an id gets, escaped
		slices.Repeat([]string{"c-1234567"}, 1_000_000),             // the largest import
		{strings.Repeat("\x01", 100_000)},                           // of a locked entry
	} {
		logged, records := 0, auditRecords("import", ids)
		for _, record := range records {
			logged += strings.Count(record, "\nTOKEND_ID=")
			message, _, _ := strings.Cut(record, "\n")
			if len(message) >= 48<<10 || len(record) > 128<<10 || strings.Count(record, "\n") > 1024 {
				t.Fatalf("a record has %d bytes in %d fields", len(record), strings.Count(record, "\n"))
			}
		}
		if logged != len(ids) || len(records) > 2000 {
			t.Errorf("%d of %d ids are logged, in %d records", logged, len(ids), len(records))
		}
	}
}
