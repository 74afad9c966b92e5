package refusals

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tokend/tokend/api/internal/transport"
)

func TestAFloodOfOneKindHidesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var text strings.Builder
		l := NewLog(slog.New(slog.NewTextHandler(&text, nil)))
		write := func(reason, detail string) {
			l.Write(Kind{Message: reason + detail, Reason: reason, Detail: detail}, transport.Peer{}, func() []slog.Attr { return nil })
		}
		for range lineBurst + 7 {
			write("invalid", "-none")
			l.Dropped(transport.Peer{}, "why")
		}
		write("invalid", "-none")
		for range 20 {
			write("disabled", "")
			write("invalid", "-known")
		}
		time.Sleep(leftOutInterval)
		synctest.Wait()
		l.ReportLeftOut()

		for line, want := range map[string]int{
			"msg=invalid-none\n": lineBurst, "msg=invalid-known\n": 20, "msg=disabled\n": 20, "left out": 1,
			"count=15 reasons.dropped=7 reasons.invalid=8\n": 1,
		} {
			if got := strings.Count(text.String(), line); got != want {
				t.Errorf("%q is logged %d times, want %d", line, got, want)
			}
		}
	})
}
