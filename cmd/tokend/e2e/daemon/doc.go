// Package daemon tests the whole daemon through its sockets: the real binary, or
// package api in the test's own process.
package daemon
