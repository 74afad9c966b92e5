package fleet

import (
	"context"

	"github.com/tokend/tokend/shadow/manage"
)

// History returns this host's history.
func (b *Backend) History(ctx context.Context) (manage.History, error) { return b.file.History(ctx) }
