package rig

import (
	"testing"
	"time"
)

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls for something that another goroutine or process does in its own time.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	const limit = 2 * time.Minute // no test that passes comes near it
	for began := time.Now(); !done(); time.Sleep(min(time.Millisecond+time.Since(began)/10, 50*time.Millisecond)) {
		if time.Since(began) > limit {
			t.Fatal("gave up waiting:", what)
		}
	}
}
