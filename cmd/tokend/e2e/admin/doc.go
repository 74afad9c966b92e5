// Package admin tests `tokend admin` as a process: with the daemon and the CLI
// beside it, under signals and SIGKILL, and through the manual's example.
package admin
