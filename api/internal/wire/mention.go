package wire

import "regexp"

// nameLike matches no generated or foreign token, which have 20 bytes or more.
var nameLike = regexp.MustCompile(`^[A-Za-z0-9_.\[\]-]{1,19}$`)

// Mention returns a space and a caller's word in quotes, for an error. It returns
// nothing for a word that could be a misplaced token.
func Mention(name string) string {
	if !nameLike.MatchString(name) {
		return ""
	}
	return ` "` + name + `"`
}
