// Package integration tests the tokend binary from outside, on scratch sockets
// and loopback ports.
//
// The tests that also need nginx, Caddy, Traefik, Cyrus SASL, git or Python carry
// the build tag "integration"; `make integration` runs them. They run the files
// in docs/examples, with only addresses and paths replaced. A missing program
// fails its tests, which say what to install.
package integration
