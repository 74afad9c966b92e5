package integration

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

const module = "github.com/tokend/tokend"

func TestAnotherModuleGuardsAHandler(t *testing.T) {
	s := newSandbox(t)
	plain, deployer := s.Must("create", "plain"), s.Must("create", "ci", "--scope", "deploy")
	daemon := s.StartDaemon()

	checkout, err := filepath.Abs("../../../..")
	must(t, err)
	web := endpoint{"tcp", freePort(t)}
	s.WriteFile("main.go", example(t, "service/main.go", "/run/tokend/tokend.sock", s.Socket, "127.0.0.1:3000",
		web.address))
	s.WriteFile("go.mod", fmt.Sprintf("module example.org/service\ngo 1.26.0\nrequire %s v0.0.0\nreplace %[1]s => %q\n",
		module, checkout))
	build := exec.Command("go", "build", "-buildvcs=false", "-o", "service")
	build.Dir = s.Dir
	build.Env = append(os.Environ(), "GOPROXY=off", "GOWORK=off") // it must need no download
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}

	program := filepath.Join(s.Dir, "service")
	info, err := buildinfo.ReadFile(program)
	must(t, err)
	if len(info.Deps) != 1 || info.Deps[0].Path != module {
		t.Errorf("the program links more than tokend:\n%s", info)
	}

	s.StartListening("service", exec.Command(program), web.network, web.address)
	deploy := func(headers ...string) response {
		return web.send(t, "POST", "/deploy", "", append(headers, contentLength(""))...)
	}
	if got := deploy(bearer(deployer)).want(t, 200).body; got != "deploying for ci\n" {
		t.Errorf("the handler said %q", got)
	}
	deploy().want(t, 401)
	deploy(bearer("wrong")).want(t, 401)
	deploy(bearer(plain)).want(t, 403)
	s.Must("revoke", "plain")
	deploy(bearer(plain)).want(t, 401)
	must(t, daemon.Stop())
	deploy(bearer(deployer)).want(t, 503)
}
