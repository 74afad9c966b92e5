// Package proof holds no code, only tests that try to break tokend's promises on
// the real binary. docs/testing.md says what each shows.
//
// They are quick by default. TOKEND_PROOF=long runs them for minutes from a fresh
// seed, and TOKEND_SEED=N repeats one.
package proof
