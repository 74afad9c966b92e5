package manage

import (
	"slices"
	"sync"
	"time"
)

// maxGatherTime is the longest that a write is put off so that more calls can share it.
const maxGatherTime = 5 * time.Millisecond

// A queue holds the calls that came while a write was under way.
type queue struct {
	mu      sync.Mutex
	waiting []*call
	writing bool // a goroutine runs writeAll

	wanted   int           // if not zero, the length that gather waits for
	gathered chan struct{} // closed when that is reached
}

// add reports whether the caller must start the writing goroutine.
func (q *queue) add(c *call) (start bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, c)
	if len(q.waiting) == q.wanted {
		close(q.gathered)
		q.wanted = 0
	}
	start, q.writing = !q.writing, true
	return start
}

// remove reports false if a write has taken the call already.
func (q *queue) remove(c *call) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.waiting, c)
	if i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
	}
	return i >= 0
}

// take returns the oldest call and all others that agree with it on Create, in order.
// After it has returned nil, the writing goroutine must end.
func (q *queue) take() (batch []*call) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var rest []*call
	for _, c := range q.waiting {
		if c.options.Create == q.waiting[0].options.Create {
			batch = append(batch, c)
		} else {
			rest = append(rest, c)
		}
	}
	q.waiting, q.writing = rest, batch != nil
	return batch
}

func (q *queue) len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.waiting)
}

// gather waits until n calls are queued, or for timeout. Busy callers come back
// just after their write, and would otherwise share only every other one.
func (q *queue) gather(n int, timeout time.Duration) {
	gathered := make(chan struct{})
	q.mu.Lock()
	q.wanted, q.gathered = n, gathered
	enough := len(q.waiting) >= n
	q.mu.Unlock()
	if !enough {
		select {
		case <-gathered:
		case <-time.After(timeout):
		}
	}
}
