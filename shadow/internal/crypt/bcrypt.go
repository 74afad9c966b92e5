package crypt

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/crypto/bcrypt"
)

const (
	maxBcryptCost   = 17 // also the most that htpasswd writes
	soundBcryptCost = 10
	bcryptSaltChars = 22
	bcryptKeyBytes  = 72
)

// bcryptScheme reads COST$SALTDIGEST. The prefixes tell of bugs that other
// implementations once had; the algorithm is the same.
func bcryptScheme(prefix string) *scheme {
	return &scheme{
		name:   "bcrypt",
		prefix: prefix,
		rate:   rateBcrypt,
		verify: func(body string, secret []byte) bool {
			// Makers ignore the rest of a longer secret, and clients still send it.
			secret = secret[:min(len(secret), bcryptKeyBytes)]
			return bcrypt.CompareHashAndPassword([]byte(prefix+body), secret) == nil
		},
	}
}

func rateBcrypt(body string) (rating, error) {
	digits, body, _ := strings.Cut(body, "$")
	cost, err := strconv.ParseUint(digits, 10, 8)
	switch {
	case err != nil || len(digits) != 2 || int(cost) < bcrypt.MinCost:
		return rating{}, errors.New("the cost is not two digits, 04 or more")
	case cost > maxBcryptCost:
		return rating{}, fmt.Errorf("the cost is over the ceiling of %d", maxBcryptCost)
	case len(body) < bcryptSaltChars || !bcryptAlphabet.spells(body[:bcryptSaltChars]):
		return rating{}, errSalt
	case bcryptAlphabet.size(body[bcryptSaltChars:]) != 23:
		return rating{}, errDigest
	}
	return rating{weak: cost < soundBcryptCost}, nil
}
