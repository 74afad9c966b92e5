package proof

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/tokend/tokend/cmd/tokend/e2e/rig"
	"github.com/tokend/tokend/shadow"
)

// model's inputs are edits, of which the verb "verify" changes nothing.
var model = porcupine.Model{
	Partition: func(history []porcupine.Operation) [][]porcupine.Operation {
		byID := make(map[string][]porcupine.Operation)
		for _, op := range history {
			id := op.Input.(edit).id
			byID[id] = append(byID[id], op)
		}
		return slices.Collect(maps.Values(byID))
	},
	Init: func() any { return state{} },
	Step: func(before, input, output any) (bool, any) {
		s, e := before.(state), input.(edit)
		if e.verb == "verify" {
			return output == s.verdict(e.secret), s
		}
		next, done := s.after(e)
		return output == done, next
	},
	DescribeOperation: func(input, output any) string {
		e := input.(edit)
		return fmt.Sprintf("%s %s %.12s %s: %v", e.verb, e.id, e.secret, e.way, output)
	},
}

// A recording is the history of one daemon's life.
type recording struct {
	editor
	t     *testing.T
	began time.Time

	mu      sync.Mutex
	history []porcupine.Operation
	secrets map[string][]string // every one that each id has had, oldest first
}

func (rec *recording) note(client int, e edit, called time.Duration, output any, err error) {
	returned := time.Since(rec.began)
	if err != nil {
		rec.t.Error(err)
		return
	}
	rec.mu.Lock()
	defer rec.mu.Unlock()
	rec.history = append(rec.history, porcupine.Operation{ClientId: client, Input: e, Call: int64(called), Output: output, Return: int64(returned)})
	if output == true && (e.verb == "create" || e.verb == "rotate") {
		rec.secrets[e.id] = append(rec.secrets[e.id], e.secret)
	}
}

func (rec *recording) edit(client int, e edit) {
	called := time.Since(rec.began)
	done, err := rec.perform(&e)
	rec.note(client, e, called, done, err)
}

// ask presents the secret that id had that many changes ago.
func (rec *recording) ask(client int, c *rig.Conn, id string, ago int) {
	secret := "none yet, and long enough to be outside the budget"
	rec.mu.Lock()
	if had := rec.secrets[id]; ago < len(had) {
		secret = had[len(had)-1-ago]
	}
	route := len(rec.history)
	rec.mu.Unlock()
	called := time.Since(rec.began)
	verdict, err := rec.verify(c, route, id, secret)
	rec.note(client, edit{verb: "verify", id: id, secret: secret}, called, verdict, err)
}

// TestLinearizability checks that every verdict is that of the file at some
// moment between the request and its reply, in one order for all clients.
func TestLinearizability(t *testing.T) {
	forEachSize(t, func(t *testing.T, large bool) {
		r := seeded(t)
		for round := 0; round < quickOrLong(1, 20) && !t.Failed(); round++ {
			t.Run(fmt.Sprint("round", round), func(t *testing.T) { record(t, r, large).check() })
		}
	})
}

func record(t *testing.T, r *rand.Rand, large bool) *recording {
	box := newHost(t)
	if large {
		writeLargeStore(t, box)
	}
	serve(t, box, box.Command("serve"))
	rec := &recording{editor: editor{Host: box, layout: large}, t: t, began: time.Now(), secrets: make(map[string][]string)}
	ids := []string{"a", "b", "c"}
	var editors, verifiers sync.WaitGroup
	for client := range 2 {
		r, c := fork(r), box.Dial(box.Socket)
		editors.Go(func() {
			for range 50 {
				id := pick(r, ids...)
				rec.edit(client, randomEdit(r, id))
				rec.ask(client, c, id, 0) // with no pause
				rec.ask(client, c, id, 1)
				time.Sleep(time.Duration(r.Int64N(int64(4 * settling))))
			}
		})
	}
	overtaker, first, second := fork(r), box.Dial(box.Socket), box.Dial(box.Socket)
	editors.Go(func() { rec.overtakeHashes(overtaker, first, second) })

	edited := make(chan struct{})
	for client := 4; client < 8; client++ {
		r, c := fork(r), box.Dial(box.Socket)
		verifiers.Go(func() {
			for !t.Failed() {
				select {
				case <-edited:
					return
				case <-time.After(time.Duration(r.IntN(2000)) * time.Microsecond):
					rec.ask(client, c, pick(r, ids...), pick(r, 0, 0, 0, 1, 2))
				}
			}
		})
	}
	editors.Wait()
	close(edited)
	verifiers.Wait()
	return rec
}

// overtakeHashes replaces a secret while it is being hashed. The result reaches
// the cache after the reload has cleared it, and must admit nobody.
func (rec *recording) overtakeHashes(r *rand.Rand, first, second *rig.Conn) {
	const id = "overtaken"
	rec.edit(2, edit{verb: "create", id: id, way: byRename, cost: cheap})
	for range 8 {
		rec.edit(2, edit{verb: "rotate", id: id, way: byRename, secret: chosenSecret(r), cost: shadow.DefaultCost()})
		var hashing sync.WaitGroup
		hashing.Go(func() { rec.ask(3, second, id, 0) })
		time.Sleep(time.Duration(1+r.IntN(8)) * time.Millisecond)
		rec.edit(2, edit{verb: "rotate", id: id, way: byRename, secret: chosenSecret(r), cost: cheap})
		hashing.Wait()
		rec.ask(2, first, id, 1)
		rec.ask(2, first, id, 0)
		time.Sleep(8 * settling)
	}
}

func (rec *recording) check() {
	t := rec.t
	seen := make(map[string]int)
	for _, op := range rec.history {
		if e := op.Input.(edit); e.verb == "verify" {
			seen[op.Output.(string)]++
		} else if op.Output == true {
			seen["edits"]++
		}
	}
	t.Log(seen)
	if result, info := porcupine.CheckOperationsVerbose(model, rec.history, time.Minute); result != porcupine.Ok {
		picture, err := os.CreateTemp("", "tokend-history-*.html")
		must(t, err)
		defer picture.Close()
		must(t, porcupine.Visualize(model, info, picture))
		t.Fatalf("the history is %s; it is drawn in %s", result, picture.Name())
	}
	if seen["accepted"] == 0 || seen["invalid"] == 0 || seen["edits"] < 30 {
		t.Error("too little happened to prove anything")
	}
}
