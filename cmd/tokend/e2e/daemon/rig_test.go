package daemon

import (
	"testing"
	"time"

	"github.com/tokend/tokend/cmd/tokend/e2e/daemonrig"
	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

var (
	must                        = rig.Must
	request                     = rig.Request
	auth, bearer, basic         = daemonrig.Auth, daemonrig.Bearer, daemonrig.Basic
	forge, counted, exchangeAll = daemonrig.Forge, daemonrig.Counted, daemonrig.ExchangeAll
)

func newDaemon(t *testing.T) *daemonrig.Daemon { return daemonrig.New(rig.NewHost(t)) }

const day = 24 * time.Hour
