package crypt

import (
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"strings"

	"github.com/tokend/tokend/shadow/secret"
)

// The schemes in this file are one round of a plain digest.

var (
	tokenSHA256   = sha256Scheme("sha256", "$sha256$", func([]byte) bool { return true })
	foreignSHA256 = sha256Scheme("foreign", foreignPrefix, secret.ForeignShaped)
)

const foreignPrefix = "$foreign-sha256$"

// sha256Scheme reads a SHA-256 in hex. Only secrets that pass allowed can match.
func sha256Scheme(name, prefix string, allowed func(secret []byte) bool) *scheme {
	return &scheme{
		name:   name,
		prefix: prefix,
		check: func(body string) (costInfo, error) {
			if len(body) != 2*sha256.Size || !hexAlphabet.containsAll(body) {
				return costInfo{}, errors.New("the digest must be 64 lower-case hex digits")
			}
			return costInfo{}, nil
		},
		verify: func(body string, secret []byte) bool {
			var stored, computed [2 * sha256.Size]byte
			copy(stored[:], body)
			return allowed(secret) && equal(stored[:], appendSHA256(computed[:0], secret))
		},
	}
}

// NewSHA256 hashes a generated token. Its 256 random bits need neither a salt
// nor a slow hash; no chosen secret may be stored this way.
func NewSHA256(token []byte) Hash {
	return Hash{text: string(appendSHA256([]byte(tokenSHA256.prefix), token)), scheme: tokenSHA256}
}

// NewForeign hashes a foreign token.
func NewForeign(token []byte) Hash {
	return Hash{text: string(AppendForeign(nil, token)), scheme: foreignSHA256}
}

// ForeignLen is the length of a foreign token's stored hash.
const ForeignLen = len(foreignPrefix) + 2*sha256.Size

// AppendForeign appends the text of a foreign token's stored hash to dst.
func AppendForeign(dst, token []byte) []byte {
	return appendSHA256(append(dst, foreignPrefix...), token)
}

// LooksForeign reports, without parsing it, whether text could be a foreign token's stored hash.
func LooksForeign(text string) bool { return strings.HasPrefix(text, foreignPrefix) }

func appendSHA256(dst, secret []byte) []byte {
	sum := sha256.Sum256(secret)
	return hex.AppendEncode(dst, sum[:])
}

var (
	plainSHA1  = sha1Scheme("sha1", "{SHA}", 0, 0)
	saltedSHA1 = sha1Scheme("ssha", "{SSHA}", 1, 64)
)

// sha1Scheme reads base64(SHA-1(secret + salt) + salt).
func sha1Scheme(name, prefix string, minSalt, maxSalt int) *scheme {
	return &scheme{
		name:   name,
		prefix: prefix,
		check: func(body string) (costInfo, error) {
			if salt := paddedSize(body) - sha1.Size; salt < minSalt || salt > maxSalt {
				return costInfo{}, errDigest
			}
			return costInfo{weak: true}, nil
		},
		verify: func(body string, secret []byte) bool {
			stored := decodeBase64(body)
			salted := slices.Concat(secret, stored[sha1.Size:])
			defer clear(salted)
			sum := sha1.Sum(salted)
			return equal(stored[:sha1.Size], sum[:])
		},
	}
}
