package lockfile_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"sync"

	"github.com/tokend/tokend/lockfile"
)

// Five writers add to one counter, and none of their updates is lost.
func ExampleUpdate() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "counter")

	increment := func(current *os.File) ([]byte, error) {
		count := 0
		if current != nil {
			if _, err := fmt.Fscan(current, &count); err != nil {
				return nil, err
			}
		}
		return fmt.Appendln(nil, count+1), nil
	}
	var writers sync.WaitGroup
	for range 5 {
		writers.Go(func() {
			if err := lockfile.Update(context.Background(), path, increment); err != nil {
				log.Fatal(err)
			}
		})
	}
	writers.Wait()

	count, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(string(count))
	// Output: 5
}
