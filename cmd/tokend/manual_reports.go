package main

import (
	"errors"

	"github.com/tokend/tokend/cmd/tokend/internal/manual"
)

// reportsByVerb explains what each verb prints under --json. The fields and their
// types come from the reports themselves; one without a meaning here is an error.
func reportsByVerb() (map[string]manual.Report, error) {
	var faults error
	explained := func(r manual.Report, err error) manual.Report {
		faults = errors.Join(faults, err)
		return r
	}
	statusFields := map[string]string{
		"version":   "the daemon's version",
		"file":      "the absolute path of the store that it serves",
		"digest":    "`sha256:` and the digest of the last good file's bytes; empty if there has been none",
		"loaded_at": "when that file was loaded; the year 1 if there has been none",
		"error":     "why the file is bad; empty while it is good",
		"tokens":    "entries in the last good file",
		"locked":    "how many of them accept nothing because of a fault",
		"hashes":    "stored-hash checks since the start, dummies included",
		"reloads":   "times that a changed file was loaded",
		"cache":     "the state of the cache",
	}
	for field, meaning := range cacheFields {
		statusFields["cache."+field] = meaning
	}
	reports := map[string]manual.Report{
		"set": explained(manual.ReportOf[setReport](map[string]string{
			"id":      "the token's id",
			"changed": "whether the store was written",
		})),
		"list":   {Summary: "With `--json` it prints an array, sorted by id, of the objects that `show` prints."},
		"show":   explained(manual.ReportOf[tokenReport](tokenFields)),
		"verify": explained(manual.ReportOf[verdictReport](verdictFields)),
		"check":  explained(manual.ReportOf[checkReport](checkFields)),
		"import": explained(manual.ReportOf[importReport](importFields)),
		"status": explained(manual.ReportOf[statusReport](statusFields)),
		"cache":  explained(manual.ReportOf[cacheReport](cacheFields)),
	}
	return reports, faults
}

var tokenFields = map[string]string{
	"id":                   "the token's id",
	"state":                "the first that applies of `locked`, `disabled`, `expired` and `active`",
	"fault":                "why the entry is locked; otherwise empty",
	"disabled":             "whether it is switched off",
	"scopes":               "the scopes that it holds",
	"scheme":               "the scheme of its hash",
	"key":                  "the public KEY part of a generated token; empty for any other secret",
	"comment":              "the text given with `--comment`",
	"created":              "when it was made, if the store says",
	"expires":              "when it ends; null for never",
	"last_used":            "when this host last accepted any of its secrets; null if not seen or not known",
	"tracked_since":        "since when its use has been tracked; null if last use is not known",
	"tracked_until":        "when the daemon last saved what it tracked",
	"previous":             "its earlier secrets that are still valid",
	"previous[].scheme":    "the scheme of that secret's hash",
	"previous[].key":       "that secret's KEY, if it is a generated token",
	"previous[].until":     "when that secret ends",
	"previous[].last_used": "when this host last accepted that secret",
	"meta":                 "the entry's `meta`, as it stands in the store",
}

var verdictFields = map[string]string{
	"valid":   "whether the secret is accepted",
	"id":      "the id of an accepted token",
	"scopes":  "all the scopes of an accepted token",
	"expires": "when an accepted token ends, if it does",
	"reason":  "`invalid`, `expired`, `disabled` or `scope` for a refusal; `busy` or `unavailable` if the secret was not checked",
}

var checkFields = map[string]string{
	"file":               "the path that was checked",
	"ok":                 "true unless the file is bad or an entry is locked",
	"error":              "why the file is bad; otherwise empty",
	"tokens":             "entries in the file, locked ones included",
	"locked":             "the entries that accept nothing because of a fault",
	"locked[].id":        "the entry's id",
	"locked[].message":   "its fault",
	"warnings":           "what works, but should be mended",
	"warnings[].id":      "the entry's id; empty for a warning about the file",
	"warnings[].message": "what is wrong, and what to do",
}

var importFields = map[string]string{
	"dry_run":           "true if `--dry-run` kept the store from being written",
	"added":             "the ids that are new",
	"unchanged":         "the ids that had the same secret already",
	"overwritten":       "the ids whose secret was replaced",
	"skipped":           "the accounts left out, as unsupported or as repeats of a name",
	"skipped[].line":    "the account's line in FILE, in formats that go by lines",
	"skipped[].id":      "the account's name",
	"skipped[].reason":  "why it was left out",
	"warnings":          "the accounts that are in the store, but not quite as in FILE",
	"warnings[].line":   "the account's line in FILE, in formats that go by lines",
	"warnings[].id":     "the account's name",
	"warnings[].reason": "how it differs",
}

var cacheFields = map[string]string{
	"enabled":   "whether the cache is on",
	"entries":   "right secrets in the cache",
	"hits":      "secrets that the cache knew, as right or as wrong",
	"misses":    "secrets that the cache did not know",
	"contended": "inserts given up because the cache's lock was held",
	"evictions": "entries dropped to make room",
}
