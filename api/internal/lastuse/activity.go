package lastuse

import (
	"math"
	"strings"
	"sync/atomic"
	"time"
)

// retired is the count of an activity that has left the tracker's map.
const retired = math.MinInt64

// An activity is the recent use of one id. Updating it takes no lock.
type activity struct {
	unsaved atomic.Int64 // acceptances that the file does not count yet
	secrets atomic.Pointer[secretActivity]
}

// A secretActivity is an element of a list that only grows at its head.
type secretActivity struct {
	key  string
	last atomic.Int64 // Unix time
	next *secretActivity
}

// touch counts an acceptance, and reports false if the activity is retired. The
// time is stored first, so whoever sees the count sees the time too.
func (a *activity) touch(key string, now int64) bool {
	if s := a.secret(key); s.last.Load() != now {
		s.last.Store(now)
	}
	return a.unsaved.Add(1) > 0
}

func (a *activity) secret(key string) *secretActivity {
	for {
		head := a.secrets.Load()
		for s := head; s != nil; s = s.next {
			if s.key == key {
				return s
			}
		}
		a.secrets.CompareAndSwap(head, &secretActivity{key: strings.Clone(key), next: head})
	}
}

// retireIfIdle reports whether the activity was last touched before a time. If
// so, every later touch fails, and no count is lost by dropping it.
func (a *activity) retireIfIdle(since time.Time) bool {
	count := a.unsaved.Load()
	for s := a.secrets.Load(); s != nil; s = s.next {
		if s.last.Load() >= since.Unix() {
			return false
		}
	}
	return a.unsaved.CompareAndSwap(count, retired)
}
