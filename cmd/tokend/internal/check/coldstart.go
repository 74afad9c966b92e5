package check

import (
	"fmt"
	"time"

	"github.com/tokend/tokend/shadow"
	"github.com/tokend/tokend/verifycache"
)

const (
	// slowColdStart is the estimate above which check warns.
	slowColdStart = 3 * time.Second
	// Of each kind of hash, at most so many are timed, and no more once so much time has gone.
	maxSamples    = 5
	maxSampleTime = 200 * time.Millisecond
	// A hash that needs more than maxSampleMemory is not run, and is taken to fill a
	// mebibyte each millisecond. One that outlasts sampleTimeout counts as that long.
	maxSampleMemory = 64 << 20
	sampleTimeout   = 500 * time.Millisecond
)

// A coldStart estimates how long a daemon with an empty cache hashes before it
// has accepted every secret once. It assumes that all of them are in use.
type coldStart struct {
	hashes map[hashKind][]shadow.Hash
}

// Hashes of one kind cost about the same.
type hashKind struct {
	scheme    string
	memory    int64
	generated bool
}

func (c *coldStart) add(e *shadow.Entry, now time.Time) {
	if e.Disabled() || e.Expired(now) {
		return
	}
	t := e.Token()
	for _, secret := range append(t.Previous, t.Current) {
		if !secret.Live(now) || secret.Hash.TokenOnly() || secret.Hash.Foreign() {
			continue
		}
		if c.hashes == nil {
			c.hashes = make(map[hashKind][]shadow.Hash)
		}
		kind := hashKind{secret.Hash.Scheme(), secret.Hash.Memory(), secret.Key != ""}
		c.hashes[kind] = append(c.hashes[kind], secret.Hash)
	}
}

// estimate times a few hashes of each kind on this machine.
func (c *coldStart) estimate() (total time.Duration) {
	for kind, hashes := range c.hashes {
		workers := min(verifycache.HashesAtOnce(kind.generated, kind.memory), len(hashes))
		total += timeOfOne(kind, hashes) * time.Duration(len(hashes)) / time.Duration(workers)
	}
	return total
}

// timeOfOne keeps check quick and small, even on hashes at their cost ceilings.
func timeOfOne(kind hashKind, hashes []shadow.Hash) time.Duration {
	if kind.memory > maxSampleMemory {
		return time.Duration(kind.memory>>20) * time.Millisecond
	}
	timed := make(chan time.Duration, 1)
	go func() { timed <- meanTime(hashes) }()
	select {
	case mean := <-timed:
		return mean
	case <-time.After(sampleTimeout):
		return sampleTimeout
	}
}

func meanTime(hashes []shadow.Hash) time.Duration {
	samples, timed, start := min(len(hashes), maxSamples), 0, time.Now()
	for ; timed < samples && (timed == 0 || time.Since(start) < maxSampleTime); timed++ {
		hashes[timed*len(hashes)/samples].Verify([]byte("a wrong secret costs as much"))
	}
	return time.Since(start) / time.Duration(timed)
}

func (c *coldStart) advice(estimate time.Duration) string {
	const cheap = 1 << 20 // the default hash of a generated token needs far less memory
	costly := map[bool]int{}
	for kind, hashes := range c.hashes {
		if !kind.generated || kind.memory > cheap {
			costly[kind.generated] += len(hashes)
		}
	}
	cure := "in so large a store, create and rotate tokens with --scheme sha256"
	if costly[true] > 0 {
		cure = fmt.Sprintf("%d generated tokens have a slow hash that they do not need: replace each with "+
			"`tokend rotate ID --grace 7d`, "+
			"or keep it with `tokend set ID --secret-stdin --scheme sha256`", costly[true])
	} else if costly[false] > 0 {
		cure = "move to generated tokens with `tokend rotate ID --grace 7d`, adding --scheme sha256 in a large store"
	}
	return fmt.Sprintf("after a reboot or a cache flush, clients may be told to retry for up to %v; %s",
		estimate.Round(time.Second), cure)
}
