package proof

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

var (
	must    = rig.Must
	request = rig.Request
)

func isLong() bool { return os.Getenv("TOKEND_PROOF") == "long" }

func quickOrLong[T any](quick, long T) T {
	if isLong() {
		return long
	}
	return quick
}

// seeded returns the source of a proof's choices. It does not fix the scheduler's.
func seeded(t *testing.T) *rand.Rand {
	seed := quickOrLong(1, rand.Uint64())
	if text := os.Getenv("TOKEND_SEED"); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		must(t, err)
	}
	t.Logf("TOKEND_SEED=%d", seed)
	return rand.New(rand.NewPCG(seed, 0))
}

// fork returns a source for another goroutine.
func fork(r *rand.Rand) *rand.Rand { return rand.New(rand.NewPCG(r.Uint64(), r.Uint64())) }

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

// newHost has an empty store and no daemon.
func newHost(t *testing.T) *rig.Host {
	box := rig.NewHost(t)
	box.Must("init")
	return box
}

// serve starts cmd, which must then last until the test ends and stop cleanly.
func serve(t *testing.T, box *rig.Host, cmd *exec.Cmd) *rig.Process {
	t.Helper()
	p := box.StartListening("tokend", cmd, "unix", box.Socket)
	t.Cleanup(func() {
		if err := p.Stop(); err != nil {
			t.Errorf("the daemon ended with %v", err)
		}
	})
	return p
}

// limited makes cmd run under the shell's ulimit with that option and value.
func limited(cmd *exec.Cmd, option string, value int) *exec.Cmd {
	cmd.Path = "/bin/sh"
	cmd.Args = append([]string{"sh", "-c", fmt.Sprintf(`ulimit %s %d && exec "$@"`, option, value), "sh"}, cmd.Args...)
	return cmd
}

// exitCode is -1 for a process that was killed or did not start.
func exitCode(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	} else if err != nil {
		return -1
	}
	return 0
}

func auth(credential string, headers ...string) string {
	return request("GET /v1/auth", append([]string{"Authorization: Bearer " + credential}, headers...)...)
}
