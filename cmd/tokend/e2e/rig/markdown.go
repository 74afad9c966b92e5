package rig

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// A Block is a fenced block of code in a Markdown page.
type Block struct {
	Language string
	Text     string
}

var fence = regexp.MustCompile("(?s)```(\\w*)\n(.*?)```")

// Blocks returns the blocks of code in markdown.
func Blocks(markdown string) (blocks []Block) {
	for _, match := range fence.FindAllStringSubmatch(markdown, -1) {
		blocks = append(blocks, Block{match[1], match[2]})
	}
	return blocks
}

// BlockWith returns the text of the first block that holds part, in the page at path.
func BlockWith(t testing.TB, path, part string) string {
	t.Helper()
	page, err := os.ReadFile(path)
	Must(t, err)
	for _, block := range Blocks(string(page)) {
		if strings.Contains(block.Text, part) {
			return block.Text
		}
	}
	t.Fatalf("%s has no block with %q", path, part)
	return ""
}
