// Package admin tests `tokend admin` as a process: with the daemon and the CLI
// running too, under signals and SIGKILL, and through the manual's example.
package admin
