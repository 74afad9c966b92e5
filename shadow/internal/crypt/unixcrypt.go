package crypt

import (
	"crypto/md5"
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"hash"
	"strings"

	"github.com/GehirnInc/crypt/apr1_crypt"
	unixcrypt "github.com/go-crypt/x/crypt"
)

// The bounds on rounds apply to SHA-crypt and SCRAM alike.
const (
	maxRounds       = 1_000_000
	minStrongRounds = 100_000
)

const (
	minSHACryptRounds     = 1000
	defaultSHACryptRounds = 5000
)

var (
	sha256Crypt = shaCryptScheme("sha256crypt", "$5$", sha256.New)
	sha512Crypt = shaCryptScheme("sha512crypt", "$6$", sha512.New)

	md5Crypt = &scheme{
		name:   "md5crypt",
		prefix: "$1$",
		check:  checkMD5Crypt,
		verify: func(body string, secret []byte) bool {
			salt, digest, _ := strings.Cut(body, "$")
			return equal([]byte(digest), unixcrypt.KeyMD5Crypt(secret, []byte(salt)))
		},
	}
	apr1 = &scheme{
		name:   "apr1",
		prefix: apr1_crypt.MagicPrefix,
		check:  checkMD5Crypt,
		verify: func(body string, secret []byte) bool {
			return apr1_crypt.New().Verify(apr1_crypt.MagicPrefix+body, secret) == nil
		},
	}
)

func checkMD5Crypt(body string) (costInfo, error) {
	_, _, err := cutSalt(body, 8, md5.Size)
	return costInfo{weak: true}, err
}

// shaCryptScheme reads SALT$DIGEST or rounds=N$SALT$DIGEST.
func shaCryptScheme(name, prefix string, newHash func() hash.Hash) *scheme {
	size := newHash().Size()
	return &scheme{
		name:   name,
		prefix: prefix,
		check: func(body string) (costInfo, error) {
			f, err := parseSHACrypt(body, size)
			return costInfo{weak: f.rounds < minStrongRounds}, err
		},
		verify: func(body string, secret []byte) bool {
			f, err := parseSHACrypt(body, size)
			return err == nil && equal([]byte(f.digest), unixcrypt.KeySHACrypt(newHash, secret, []byte(f.salt), f.rounds))
		},
	}
}

type shaCryptFields struct {
	rounds       int
	salt, digest string
}

func parseSHACrypt(body string, size int) (f shaCryptFields, err error) {
	f.rounds = defaultSHACryptRounds
	if rest, ok := strings.CutPrefix(body, "rounds="); ok {
		var digits string
		digits, body, _ = strings.Cut(rest, "$")
		if f.rounds, err = parseRounds(digits, minSHACryptRounds); err != nil {
			return f, err
		}
	}
	f.salt, f.digest, err = cutSalt(body, 16, size)
	return f, err
}

func parseRounds(digits string, least uint32) (int, error) {
	n, ok := decimal(digits)
	if !ok || n < least || n > maxRounds {
		return 0, fmt.Errorf("rounds must be a number from %d to the ceiling of %d", least, maxRounds)
	}
	return int(n), nil
}

// cutSalt splits SALT$DIGEST. These schemes hash the salt as text, and the programs that
// make them let their users choose it, so it is not held to crypt's alphabet. They cut a
// long one short before storing it, so a long one here is damage.
func cutSalt(body string, maxSalt, digestSize int) (salt, digest string, err error) {
	salt, digest, _ = strings.Cut(body, "$")
	unprintable := func(r rune) bool { return r < ' ' || r > '~' }
	if len(salt) > maxSalt || strings.ContainsFunc(salt, unprintable) {
		return "", "", errSalt
	}
	if cryptAlphabet.size(digest) != digestSize {
		return "", "", errDigest
	}
	return salt, digest, nil
}
