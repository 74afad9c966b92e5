// Package fleet tests the tokend binary on several hosts against a real etcd.
// The tests have the build tag "integration", since they build etcd first.
//
// TOKEND_PROOF=long makes the fault test run long, and TOKEND_SEED repeats its choices.
package fleet
