// Package integration tests the tokend binary from outside, on scratch sockets
// and loopback ports.
//
// The tests that also need a real proxy or client carry the build tag
// "integration"; `make integration` runs them. They run the files in
// docs/examples, changing only addresses, paths and the setting under test. A
// missing program fails its tests, which say what to install.
package integration
