package crypt

import (
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"slices"
)

// The schemes in this file are one round of a plain digest.

var tokenSHA256 = &scheme{
	name:   "sha256",
	prefix: "$sha256$",
	rate: func(body string) (rating, error) {
		if len(body) != 2*sha256.Size || !hexAlphabet.spells(body) {
			return rating{}, errDigest
		}
		return rating{}, nil
	},
	verify: func(body string, token []byte) bool {
		return equal([]byte(body), hexSHA256(token))
	},
}

// NewSHA256 hashes a generated token. Its 256 random bits need neither a salt
// nor a slow hash; no other secret may be stored this way.
func NewSHA256(token []byte) Hash {
	return Hash{text: tokenSHA256.prefix + string(hexSHA256(token)), scheme: tokenSHA256}
}

func hexSHA256(token []byte) []byte {
	sum := sha256.Sum256(token)
	return hex.AppendEncode(nil, sum[:])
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
		rate: func(body string) (rating, error) {
			if salt := paddedSize(body) - sha1.Size; salt < minSalt || salt > maxSalt {
				return rating{}, errDigest
			}
			return rating{weak: true}, nil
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
