package api_test

import (
	"log/slog"
	"os"

	"github.com/tokend/tokend/api"
)

func ExampleLogBuffer() {
	withoutTime := &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}
	buffer := api.NewLogBuffer(slog.NewTextHandler(os.Stdout, withoutTime))
	defer buffer.Flush()

	log := slog.New(buffer) // for both shadow.Options and api.Config
	log.Info("this call returns even if nobody reads the output")
	// Output: level=INFO msg="this call returns even if nobody reads the output"
}
