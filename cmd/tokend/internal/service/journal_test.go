package service

import (
	"slices"
	"strings"
	"testing"
)

func TestALargeEditIsLoggedInRecordsThatFit(t *testing.T) {
	ids := slices.Repeat([]string{strings.Repeat("\u200b", 85)}, 1001) // as long as an id gets, escaped
	logged := 0
	for _, record := range auditRecords("import", ids) {
		if logged += strings.Count(record, "\nTOKEND_ID="); len(record) > 128<<10 {
			t.Errorf("a record has %d bytes", len(record))
		}
	}
	if logged != len(ids) {
		t.Errorf("%d of %d ids are logged", logged, len(ids))
	}
}
