package crypt

import (
	"errors"
	"fmt"
	"strings"

	"github.com/go-crypt/x/yescrypt"
)

// minStrongYescryptMemory is libxcrypt's default.
const minStrongYescryptMemory = 16 << 20

var yescryptScheme = &scheme{
	name:   "yescrypt",
	prefix: "$y$",
	check:  checkYescrypt,
	verify: func(body string, secret []byte) bool {
		stored := []byte("$y$" + body)
		computed, err := yescrypt.Hash(secret, stored)
		return err == nil && equal(stored, computed)
	},
}

// checkYescrypt reads jNR$SALT$DIGEST, the one flavour that libxcrypt
// generates. It has no parallelism, extra time or ROM, so the ceiling on
// memory bounds time as well.
func checkYescrypt(body string) (costInfo, error) {
	setting, body, _ := strings.Cut(body, "$")
	if len(setting) != 3 || setting[0] != 'j' || !cryptAlphabet.containsAll(setting) {
		return costInfo{}, errors.New("only the default flavour, with no parameters but N and r, is supported")
	}
	logN, r := cryptAlphabet[setting[1]]+1, uint64(cryptAlphabet[setting[2]])+1
	if logN < 10 || logN > 18 || r > 32 {
		return costInfo{}, errors.New("only N of 2^10 to 2^18 and r of 1 to 32 are supported")
	}
	memory := 128 * r << logN
	if memory > maxMemory {
		return costInfo{}, fmt.Errorf("memory is over the ceiling of %d MiB", maxMemory>>20)
	}
	salt, digest, _ := strings.Cut(body, "$")
	if n := cryptAlphabet.size(salt); n < 0 || n > 64 {
		return costInfo{}, errSalt
	}
	if cryptAlphabet.size(digest) != 32 {
		return costInfo{}, errDigest
	}
	return costInfo{memory: uint32(memory), weak: memory < minStrongYescryptMemory}, nil
}
