package shadow

import (
	"errors"
	"fmt"
	"time"

	"github.com/tokend/tokend/shadow/internal/crypt"
	"github.com/tokend/tokend/shadow/secret"
)

// MaxSecretLen is the length of the longest secret, in bytes.
const MaxSecretLen = secret.MaxLen

// A Hash is a stored hash that has been parsed strictly and is within the cost
// ceilings. Hashes can be compared with ==. The zero Hash verifies nothing.
type Hash = crypt.Hash

// Cost sets the work of an argon2id hash.
type Cost = crypt.Cost

// DefaultCost returns the cost at which secrets are hashed unless told otherwise.
func DefaultCost() Cost { return crypt.DefaultCost() }

// ParseHash parses a stored hash. The error does not quote it.
func ParseHash(text string) (Hash, error) { return crypt.Parse(text) }

// A Credential is what the file holds about one secret.
type Credential struct {
	Key   string // the KEY of a generated token; empty for any other secret
	Hash  Hash
	Until time.Time // when an earlier secret ends; zero for the current one
}

// lookupName returns what finds the credential's entry without an id: a
// generated token's KEY, or a foreign token's hash. A chosen secret has none.
func (c Credential) lookupName() string {
	if c.Key == "" && c.Hash.Foreign() {
		return c.Hash.Text()
	}
	return c.Key
}

// Live reports whether the secret is still in force at now.
func (c Credential) Live(now time.Time) bool { return c.Until.IsZero() || now.Before(c.Until) }

// Holds reports whether text is exactly the secret that c was made from. It may cost a
// hash. It does not say whether to accept a request: it ignores expiry, Until and a
// disabled token.
func (c Credential) Holds(text []byte) bool {
	const bcryptReads = 72 // so it cannot tell longer secrets apart
	if c.Hash.Scheme() == "bcrypt" && len(text) >= bcryptReads {
		return false
	}
	key, _ := secret.Key(text)
	return string(key) == c.Key && c.Hash.Verify(text)
}

// GenerateToken returns a new random token.
func GenerateToken() []byte { return secret.Generate() }

// TokenShaped reports whether secret has the form of a generated token, whether
// or not its checksum is correct.
func TokenShaped(text []byte) bool { return secret.Shaped(text) }

// CheckSecret is [secret.Check].
func CheckSecret(text []byte) error { return secret.Check(text) }

// NewCredential hashes a secret with argon2id.
func NewCredential(text []byte, cost Cost) (Credential, error) {
	if err := secret.Check(text); err != nil {
		return Credential{}, err
	}
	hash, err := crypt.NewArgon2id(text, cost)
	if err != nil {
		return Credential{}, err
	}
	key, _ := secret.Key(text)
	return Credential{Key: string(key), Hash: hash}, nil
}

// NewSHA256Credential hashes a generated token with one round of SHA-256. That
// is safe for 256 random bits and for nothing less, so other secrets are refused.
func NewSHA256Credential(text []byte) (Credential, error) {
	if err := secret.Check(text); err != nil {
		return Credential{}, err
	}
	key, ok := secret.Key(text)
	if !ok {
		return Credential{}, errors.New("the sha256 scheme is for generated tokens only")
	}
	return Credential{Key: string(key), Hash: crypt.NewSHA256(text)}, nil
}

// NewForeignCredential stores an API key that another system issued, so that it
// can be presented without an id. Its hash is one round of SHA-256, which is
// safe for a random key and not for a password.
func NewForeignCredential(text []byte) (Credential, error) {
	switch {
	case secret.Shaped(text):
		return Credential{}, errors.New("this is one of tokend's generated tokens, not a foreign one")
	case !secret.ForeignShaped(text):
		return Credential{}, fmt.Errorf("a foreign token is %d to %d printable ASCII characters without spaces",
			secret.MinTokenLen, secret.MaxLen)
	}
	return Credential{Hash: crypt.NewForeign(text)}, nil
}
