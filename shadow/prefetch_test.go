package shadow

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/tokend/tokend/shadow/secret"
)

// Prefetch is given raw requests on the event loop.
func TestPrefetchTakesAnyTextAndAllocatesNothing(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	texts := [][]byte{nil, []byte("tkd_"), []byte("tkd_0123456789A"), []byte("tkd_\x00\xff23456789AB"), secret.Generate()}
	path := filepath.Join(t.TempDir(), "token.shadow")
	_, err := Init(t.Context(), path)
	check(err)
	check(Edit(t.Context(), path, func(d *Draft) error {
		for i := range 2100 {
			token := secret.Generate()
			texts = append(texts, append([]byte("Authorization: Bearer "), token...))
			credential, err := NewSHA256Credential(token)
			check(err)
			_, err = d.Put(Token{ID: fmt.Sprint(i), Current: credential})
			check(err)
		}
		return nil
	}))
	store, err := Open(path, Options{})
	check(err)
	snapshot, err := store.Snapshot(t.Context())
	check(err)
	check(store.Close())

	var touched uint32
	if allocations := testing.AllocsPerRun(20, func() { touched = snapshot.Prefetch(texts) }); allocations != 0 || touched == 0 {
		t.Errorf("%v allocations, and touched %d", allocations, touched)
	}
}
