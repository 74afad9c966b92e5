package transport

import (
	"runtime"
	"time"
)

const (
	// maxLoops keeps the loops' descriptors within spareDescriptors.
	maxLoops = 16
	// readSize is the most that is read from one connection for one batch.
	readSize = 16 << 10
	// A turn answers at most requestsPerTurn requests of one connection, and goes on
	// with at most pipelinesPerTurn of the connections that have more. So clients
	// that pipeline, however many they are, delay each turn by under a millisecond.
	requestsPerTurn  = 16
	pipelinesPerTurn = 16
	// yieldInterval is less than the 10 ms after which Go preempts a goroutine. To be
	// preempted in a system call costs far more: the runtime's monitor thread then
	// wakes every 20 µs for the next millisecond.
	yieldInterval = 5 * time.Millisecond
)

var started = time.Now()

// uptime is a clock that fits an atomic and that nobody can set.
func uptime() time.Duration { return time.Since(started) }

// A loop serves its share of the connections on one goroutine, and never waits
// for any of them. Other goroutines reach it only through post.
type loop struct {
	server *Server
	poller *poller

	acceptors []*acceptor
	conns     map[int]*conn // by descriptor
	queue     []*conn       // to be read and answered in the next batch
	spare     []*conn       // the previous queue, for reuse
	pipelines []*conn       // resting, with more requests read than answered; the oldest first

	batch    Batch
	exchange *exchange
	inputs   [][]byte // for Prefetch
	input    [readSize]byte
	output   []byte // replies that are not sent yet; empty between batches
	unsent   []unsent
	date     dateLine

	now       time.Duration // the uptime when the last wait ended
	nextSweep time.Duration // no connection has an earlier deadline
	draining  bool
	stopped   bool
}

func newLoop(s *Server) (*loop, error) {
	p, err := newPoller()
	if err != nil {
		return nil, err
	}
	return &loop{
		server: s, poller: p, conns: make(map[int]*conn),
		batch: s.Handler.NewBatch(), exchange: new(exchange),
	}, nil
}

func (l *loop) run() {
	for nextYield := yieldInterval; !l.stopped; {
		timeout := max(l.nextSweep-l.now, 0)
		if len(l.queue) > 0 || len(l.pipelines) > 0 {
			timeout = 0
		}
		events := l.poller.wait(timeout)
		l.now = uptime()
		for _, event := range events {
			if c := l.conns[int(event.Fd)]; c != nil {
				l.handle(c, event.Events)
			} else if a := l.acceptorOf(int(event.Fd)); a != nil {
				l.accept(a)
			}
		}
		for _, work := range l.poller.take() {
			work()
		}
		l.resumePipelines()
		l.serveBatch()
		if l.now >= l.nextSweep {
			l.sweep()
		}
		if l.now >= nextYield {
			nextYield = l.now + yieldInterval
			runtime.Gosched()
		}
	}
	for _, work := range l.poller.close() {
		work()
	}
}

// resumePipelines gives the connections that have rested longest a place in the next batch.
func (l *loop) resumePipelines() {
	resumed := l.pipelines[:min(len(l.pipelines), pipelinesPerTurn)]
	l.pipelines = l.pipelines[len(resumed):]
	for _, c := range resumed {
		if c.state == resting {
			c.state = reading
			l.enqueue(c)
		}
	}
	clear(resumed)
}

// serveBatch reads every queued connection, THEN looks at the store once, and
// then answers them all.
//
// That order is what keeps a revoked token out. A batch answers only bytes that
// were read before it began. They were sent earlier still, so the batch sees
// every change that was made before any of its requests was sent. Nothing may
// read from a connection between a batch's beginning and its answers: not for
// the rest of a split request, nor for the next one in a pipeline.
func (l *loop) serveBatch() {
	conns := l.queue
	l.queue = l.spare[:0]
	defer func() {
		clear(conns)
		l.spare = conns
	}()

	received := conns[:0]
	for _, c := range conns {
		if c.queued = false; l.receive(c) {
			received = append(received, c)
		}
	}
	if len(received) == 0 {
		return
	}

	begun := l.batch.TryBegin()
	if len(received) > 1 {
		for _, c := range received {
			l.inputs = append(l.inputs, c.input.Bytes())
		}
		l.batch.Prefetch(l.inputs)
		clear(l.inputs)
		l.inputs = l.inputs[:0]
	}

	declined := received[:0]
	for _, c := range received {
		if !l.answer(c, l.batch, begun) {
			declined = append(declined, c)
		}
	}
	l.flush()
	if len(declined) > 0 {
		l.waitForStore(declined)
	}
}

// handle acts on an event. It closes no connection but c, so no later event of
// the same wait can meet a descriptor that has been reused.
func (l *loop) handle(c *conn, events uint32) {
	switch c.state {
	case handshaking:
		l.wakeHandshake(c)
	case reading:
		l.enqueue(c)
	case resting: // only a hang-up is reported
		l.close(c)
	case waiting:
		l.watchForHangUp(c, events)
	case writing:
		l.send(c, nil)
	case lingering:
		if c.socket.discard(l.input[:]) != nil {
			l.close(c)
		}
	}
}

func (l *loop) enqueue(c *conn) {
	if !c.queued {
		c.queued = true
		l.queue = append(l.queue, c)
	}
}

// post has the loop run work. It reports false if the loop has ended.
func (l *loop) post(work func()) bool { return l.poller.post(work) }
