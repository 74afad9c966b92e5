// Package compat checks this tree against the latest release, which it builds
// from the repository's history: the Go API, the command line, and the files
// that either one writes and the other reads.
//
// Its tests have the integration build tag. "make compat" runs them.
package compat
