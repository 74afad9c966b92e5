// Package restart tests reloads and warm restarts with the real binary, under a
// stand-in for systemd. The boot test repeats the main cases under systemd itself.
package restart
