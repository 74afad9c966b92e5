// Package daemon tests what needs the real binary of "tokend serve": its flags,
// signals, exit and log. The tests of its routes are beside package api.
package daemon
