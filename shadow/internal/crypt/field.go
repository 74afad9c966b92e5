package crypt

import (
	"encoding/base64"
	"errors"
	"strconv"
	"strings"
)

var (
	errSalt   = errors.New("the salt is malformed or of the wrong length")
	errDigest = errors.New("the digest is malformed, truncated or followed by other text")
)

// An alphabet maps each byte to its digit's value, or to notDigit.
//
// Fields are measured with alphabets rather than decoded, because a reload
// parses every hash in the store, and because encoding/base64 skips line
// breaks even when strict.
type alphabet [256]byte

const notDigit = 0xff

var (
	base64Alphabet = newAlphabet("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
	bcryptAlphabet = newAlphabet("./ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789")
	cryptAlphabet  = newAlphabet("./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")
	hexAlphabet    = newAlphabet("0123456789abcdef")
)

func newAlphabet(digits string) *alphabet {
	var a alphabet
	for i := range a {
		a[i] = notDigit
	}
	for i := range len(digits) {
		a[digits[i]] = byte(i)
	}
	return &a
}

// containsAll reports whether s holds only digits of a.
func (a *alphabet) containsAll(s string) bool {
	for i := range len(s) {
		if a[s[i]] == notDigit {
			return false
		}
	}
	return true
}

// size returns how many bytes s encodes, or -1 unless s is their one canonical
// encoding without padding. The last digit's spare bits must be zero: its high
// bits in crypt(3)'s little-endian encoding, its low bits in the others.
func (a *alphabet) size(s string) int {
	if len(s)%4 == 1 || !a.containsAll(s) {
		return -1
	}
	if spare := len(s) * 6 % 8; spare > 0 {
		mask := byte(1)<<spare - 1
		if a == cryptAlphabet {
			mask <<= 6 - spare
		}
		if a[s[len(s)-1]]&mask != 0 {
			return -1
		}
	}
	return len(s) * 6 / 8
}

// paddedSize is size for standard base64 with its padding.
func paddedSize(s string) int {
	if len(s)%4 != 0 {
		return -1
	}
	return base64Alphabet.size(strings.TrimSuffix(strings.TrimSuffix(s, "="), "="))
}

// decodeBase64 decodes a field that has been measured, padded or not.
func decodeBase64(s string) []byte {
	b, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(s, "="))
	if err != nil {
		panic("crypt: decoding a field that was not measured")
	}
	return b
}

// decimal parses a positive number that has no sign and no leading zero.
func decimal(s string) (uint32, bool) {
	n, err := strconv.ParseUint(s, 10, 32)
	return uint32(n), err == nil && s[0] != '0'
}
