package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/tokend/tokend/shadow"
)

func editVerb() *cli.Command {
	return &cli.Command{
		Name:  "edit",
		Usage: "edit the store in $EDITOR",
		Description: "Opens a private copy, and installs it unless it is invalid, locks an entry, or\n" +
			"the store changed meanwhile. A copy that is not installed is kept. No lock is\nheld while the editor is open.",
		UsageText: "EDITOR=nano tokend edit",
		Action:    edit,
	}
}

func edit(c *cli.Context) error {
	base, err := readStore(c)
	if err != nil {
		return err
	}
	original, err := base.Bytes()
	if err != nil {
		return fmt.Errorf("%s: %w", c.String("file"), err)
	}
	dir, err := os.MkdirTemp("", "tokend-edit-") // private, so an editor's backup files are too
	if err != nil {
		return err
	}
	copyPath := filepath.Join(dir, "token.shadow.json")
	if err = os.WriteFile(copyPath, original, 0o600); err != nil {
		return errors.Join(err, os.RemoveAll(dir))
	}

	changed, err := editCopy(c, base, original, copyPath)
	for exitCode(err) == exitRefused && wantsAnotherTry(err) {
		changed, err = editCopy(c, base, original, copyPath)
	}
	if err != nil && changed {
		return hinted{err, "your edit is not installed; it is kept in " + copyPath}
	}
	if err := os.RemoveAll(dir); err != nil {
		warn(err.Error())
	}
	if err := afterEdit(c, err); err != nil {
		return err
	}
	return printReport(c, setReport{Changed: changed})
}

// editCopy runs the editor once, and installs the copy if that has changed.
func editCopy(c *cli.Context, base *shadow.Snapshot, original []byte, copyPath string) (changed bool, err error) {
	editorErr := runEditor(copyPath)
	edited, err := os.ReadFile(copyPath)
	changed = err == nil && !bytes.Equal(edited, original)
	if err = cmp.Or(editorErr, err); err != nil || !changed {
		return changed, err
	}
	next, err := shadow.Parse(edited)
	if err == nil && next.Proxmox() {
		err = errors.New(`the fields "version" and "tokens" are missing`)
	}
	if err != nil {
		return true, refusal{fmt.Errorf("the edited copy: %w", err)}
	}
	return true, shadow.Replace(c.Context, c.String("file"), base, next)
}

func runEditor(path string) error {
	editor := cmp.Or(os.Getenv("EDITOR"), os.Getenv("VISUAL"), "vi")
	// The shell splits the editor's own arguments. The path stays out of the script.
	cmd := exec.Command("/bin/sh", "-c", editor+` "$1"`, "sh", path)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// Ctrl-C is for the editor. An ignored signal would be ignored by it too, so it is caught.
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt, syscall.SIGQUIT)
	defer signal.Stop(interrupts)
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("the editor (%s) failed: %w", editor, err)
	}
	return nil
}

func wantsAnotherTry(fault error) bool {
	if !term.IsTerminal(syscall.Stdin) {
		return false
	}
	fmt.Fprintf(os.Stderr, "tokend: %s\nEdit it again? [y/N] ", escape(fault.Error()))
	var answer string
	_, _ = fmt.Scanln(&answer) // no answer is no
	return strings.HasPrefix(strings.ToLower(answer), "y")
}
