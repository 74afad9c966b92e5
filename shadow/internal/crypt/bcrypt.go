package crypt

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/crypto/bcrypt"
)

const (
	maxBcryptCost       = 17 // also the most that htpasswd writes
	minStrongBcryptCost = 10
	bcryptSaltChars     = 22
	bcryptKeyBytes      = 72
)

// bcryptScheme reads COST$SALTDIGEST. The prefixes mark bugs that other implementations
// once had; the algorithm is the same.
func bcryptScheme(prefix string) *scheme {
	return &scheme{
		name:   "bcrypt",
		prefix: prefix,
		check:  checkBcrypt,
		verify: func(body string, secret []byte) bool {
			// Programs that make bcrypt hashes ignore the rest of a longer secret, and clients still send it.
			secret = secret[:min(len(secret), bcryptKeyBytes)]
			return bcrypt.CompareHashAndPassword([]byte(prefix+body), secret) == nil
		},
	}
}

func checkBcrypt(body string) (costInfo, error) {
	digits, body, _ := strings.Cut(body, "$")
	cost, err := strconv.ParseUint(digits, 10, 8)
	switch {
	case err != nil || len(digits) != 2 || int(cost) < bcrypt.MinCost:
		return costInfo{}, errors.New("the cost is not two digits, 04 or more")
	case cost > maxBcryptCost:
		return costInfo{}, fmt.Errorf("the cost is over the ceiling of %d", maxBcryptCost)
	case len(body) < bcryptSaltChars || !bcryptAlphabet.containsAll(body[:bcryptSaltChars]):
		return costInfo{}, errSalt
	case bcryptAlphabet.size(body[bcryptSaltChars:]) != 23:
		return costInfo{}, errDigest
	}
	return costInfo{weak: cost < minStrongBcryptCost}, nil
}
