package shadow

// IsPlaceholder reports whether name is one that clients such as git and pip
// send as the user name of HTTP Basic when only the password matters.
func IsPlaceholder(name string) bool {
	switch name {
	case "oauth2", "x-access-token", "x-token-auth", "gitlab-ci-token", "__token__", "token", "git", "api", "apikey":
		return true
	}
	return false
}
