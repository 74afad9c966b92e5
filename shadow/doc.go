// Package shadow reads, follows and edits a token.shadow file, which maps token
// ids to hashed secrets. docs/file-format.md describes the format.
//
// A [Snapshot] is one version of the file. It never changes, so any number of
// goroutines may share it. [Read] makes one; a [Store] follows a path and hands
// out a snapshot that is no older than the call that asks for it. [Edit] and its
// relatives change the file under the flock.
//
// The files are named by their job: format_* say what a file may hold, snapshot_*
// keep it in memory, store_* follow a path, and edit_* write it.
//
// A fault within an entry locks that entry alone; any other fault makes the
// whole file unusable. No error holds a secret, a hash or a line of the file.
package shadow
