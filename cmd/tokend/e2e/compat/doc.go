// Package compat checks this tree against the releases, which it builds from
// the repository's history. What their manuals show must keep working: the Go
// programs and names, the verbs and flags, and the routes, headers and fields.
// What they stored must open, and an older host must fail closed on newer data.
//
// Its tests have the integration build tag. "make compat" runs them.
package compat
