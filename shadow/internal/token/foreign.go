package token

// The lengths of a foreign token, which is an API key that another system issued.
const (
	MinForeignLen = 20
	maxForeignLen = 1024
)

// ForeignShaped reports whether text could be a foreign token: long enough, and
// printable ASCII without spaces.
func ForeignShaped(text []byte) bool {
	if len(text) < MinForeignLen || len(text) > maxForeignLen {
		return false
	}
	for _, c := range text {
		if c <= ' ' || c > '~' {
			return false
		}
	}
	return true
}
