package crypt

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"fmt"
	"testing"
	"time"
)

// rekeyedSCRAM makes a SCRAM-SHA-256 hash from a secret's raw bytes, as Kafka
// does. It follows RFC 5802 to the letter, keying a new HMAC for each round.
func rekeyedSCRAM(secret string, rounds int) string {
	sign := func(key, message []byte) []byte {
		mac := hmac.New(sha256.New, key)
		mac.Write(message)
		return mac.Sum(nil)
	}
	const salt = "0123456789abcdef"
	key := []byte(secret)
	block, salted := []byte(salt+"\x00\x00\x00\x01"), make([]byte, sha256.Size)
	for range rounds {
		block = sign(key, block)
		subtle.XORBytes(salted, salted, block)
	}
	stored := sha256.Sum256(sign(salted, []byte("Client Key")))
	encode := base64.StdEncoding.EncodeToString
	return fmt.Sprintf("SCRAM-SHA-256$%d:%s$%s:%s", rounds, encode([]byte(salt)), encode(stored[:]), encode(sign(salted, []byte("Server Key"))))
}

// The samples hold PostgreSQL's side: the same kinds of secret, normalised.
func TestSCRAMWithoutSASLprep(t *testing.T) {
	for _, secret := range []string{"no\u00a0break\u2168", "u\u0308mlaut", "soft\u00adhyphen", "latin-1 \xfc"} {
		h := mustParse(t, rekeyedSCRAM(secret, 2))
		if !h.Verify([]byte(secret)) || h.Verify([]byte(secret+"x")) {
			t.Errorf("the hash of %+q does not stand for it", secret)
		}
	}
}

func TestSCRAMNeverReducesASecretToNothing(t *testing.T) {
	if mustParse(t, rekeyedSCRAM("", 2)).Verify([]byte("\u00ad")) {
		t.Error("a soft hyphen passes for the empty secret")
	}
}

// BenchmarkSCRAM runs Verify and the same derivation re-keyed on each round, in
// turn. x-faster is how many times as fast Verify is.
func BenchmarkSCRAM(b *testing.B) {
	const secret, rounds = "correct horse: battery", 4096
	h := mustParse(b, rekeyedSCRAM(secret, rounds))
	var reused, rekeyed time.Duration
	for b.Loop() {
		start := time.Now()
		verified := h.Verify([]byte(secret))
		between := time.Now()
		text := rekeyedSCRAM(secret, rounds)
		reused, rekeyed = reused+between.Sub(start), rekeyed+time.Since(between)
		if !verified || text != h.Text() {
			b.Fatal("the two derivations differ")
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(1000*reused.Seconds()/float64(b.N), "ms/reused")
	b.ReportMetric(1000*rekeyed.Seconds()/float64(b.N), "ms/rekeyed")
	b.ReportMetric(rekeyed.Seconds()/reused.Seconds(), "x-faster")
}
