package restart

import (
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
)

// The unit's ExecReload is this verb, so its exit code is that of "systemctl reload".
func TestReloadFailsOnABrokenCertificateOrStore(t *testing.T) {
	d := warmDaemon(t)
	cert, key := filepath.Join(d.Dir, "cert.pem"), filepath.Join(d.Dir, "key.pem")
	_, err := rig.WriteCertificate(cert, key)
	rig.Must(t, err)
	d.stop()
	d.start("--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key)

	for _, path := range []string{cert, d.File} {
		good, err := os.ReadFile(path)
		rig.Must(t, err)
		rig.Must(t, os.WriteFile(path, []byte("broken"), 0o600))
		_, err = d.Run("", "reload")
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 3 || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want exit code 3 and an error about %s", err, path)
		}
		rig.Must(t, os.WriteFile(path, good, 0o600))
		d.Must("reload")
	}
	d.WantVerdict(d.token, http.StatusOK)
	d.wantHashes(0)
}
