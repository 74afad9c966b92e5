package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
)

// binary is tokend as it is shipped, in a directory that any user can reach.
var binary string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "tokend-test-")
	if err == nil {
		binary = filepath.Join(dir, "tokend")
		build := exec.Command("go", "build", "-o", binary, ".")
		build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
		err = errors.Join(build.Run(), os.Chmod(dir, 0o755), os.Chmod(binary, 0o755))
	}
	code := 1
	if err != nil {
		fmt.Fprintln(os.Stderr, "building tokend:", err)
	} else {
		code = m.Run()
	}
	os.RemoveAll(dir)
	os.Exit(code)
}

// scratchEnv puts every path that tokend uses into dir.
func scratchEnv(dir string) []string {
	return []string{
		"TOKEND_FILE=" + filepath.Join(dir, "token.shadow"),
		"TOKEND_SOCKET=" + filepath.Join(dir, "sock"),
		"TOKEND_STATE_DIR=" + filepath.Join(dir, "state"),
		"TOKEND_JOURNAL_SOCKET=" + filepath.Join(dir, "journal"),
	}
}

// TestScripts runs testdata/script. In addition to testscript's own, scripts have these commands:
//
//	exits CODE PROGRAM ARGS...   like exec, but for exactly this exit code
//	await                        wait until the daemon at $TOKEND_SOCKET answers
//	capture NAME                 put the last stdout, less its newline, into a variable
//	input TEXT                   write TEXT, with Go's escapes, to the file "input"
//	mode FILE OCTAL              check a file's permissions
//
// $TESTDATA is the testdata directory, and [root] is a condition.
func TestScripts(t *testing.T) {
	testdata, err := filepath.Abs("testdata")
	if err != nil {
		t.Fatal(err)
	}
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script",
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, scratchEnv(env.WorkDir)...)
			env.Setenv("PATH", filepath.Dir(binary)+":"+env.Getenv("PATH"))
			env.Setenv("TESTDATA", testdata)
			return os.Chmod(env.WorkDir, 0o755) // whatever the umask
		},
		Condition: func(name string) (bool, error) {
			if name != "root" {
				return false, fmt.Errorf("unknown condition %q", name)
			}
			return os.Geteuid() == 0, nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exitsCommand, "await": awaitCommand, "capture": captureCommand, "input": inputCommand, "mode": modeCommand,
		},
	})
}

func exitsCommand(ts *testscript.TestScript, _ bool, args []string) {
	code := 0
	err := ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

func awaitCommand(ts *testscript.TestScript, _ bool, _ []string) {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		conn, err := net.Dial("unix", ts.Getenv("TOKEND_SOCKET"))
		if err == nil { // the socket takes connections before it has its mode, so wait for an answer
			_ = conn.SetDeadline(deadline)
			fmt.Fprint(conn, "GET /v1/status HTTP/1.1\r\nHost: tokend\r\n\r\n")
			_, err = conn.Read(make([]byte, 1))
			conn.Close()
		}
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("the daemon does not answer: %v", err)
		}
	}
}

func captureCommand(ts *testscript.TestScript, _ bool, args []string) {
	ts.Setenv(args[0], strings.TrimSuffix(ts.ReadFile("stdout"), "\n"))
}

func inputCommand(ts *testscript.TestScript, _ bool, args []string) {
	text, err := strconv.Unquote(`"` + args[0] + `"`)
	ts.Check(err)
	ts.Check(os.WriteFile(ts.MkAbs("input"), []byte(text), 0o600))
}

func modeCommand(ts *testscript.TestScript, _ bool, args []string) {
	info, err := os.Stat(ts.MkAbs(args[0]))
	ts.Check(err)
	if got := fmt.Sprintf("%04o", info.Mode().Perm()); got != args[1] {
		ts.Fatalf("%s has mode %s, want %s", args[0], got, args[1])
	}
}
