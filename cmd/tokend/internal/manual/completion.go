package manual

import (
	"slices"
	"strings"
	"text/template"
)

// The completion scripts are lists of words and never run tokend. The library's
// own run the line typed so far with one more flag, which after "--" is just
// another argument: Tab would delete a token.

// Completion returns the script for "bash", "zsh" or "fish".
func (m Manual) Completion(shell string) (string, error) {
	groups := m.groups()
	m.Verbs = slices.Concat(m.Verbs, groups)
	script := template.New(shell).Funcs(template.FuncMap{
		"join":  func(separator string, words []string) string { return strings.Join(words, separator) },
		"words": m.argumentWords, "flags": m.flagsOf, "names": flagNames, "valueFlags": m.valueFlags,
		"takesFile": func(v Verb) bool { return v.Arguments == "FILE" },
		"zsh":       zshText, "fish": fishText,
		"groups": func() []Verb { return groups }, "firstWords": m.oneWordVerbs,
	})
	script, err := script.Parse(map[string]string{"bash": bashScript, "zsh": zshScript, "fish": fishScript}[shell])
	if err != nil {
		return "", err
	}
	var out strings.Builder
	err = script.Execute(&out, m)
	return out.String(), err
}

// groups makes a verb of each word that starts verbs of two words, such as
// "fleet" of "fleet init". Its argument is the second word.
func (m Manual) groups() (groups []Verb) {
	for _, v := range m.Verbs {
		first, second, twoWords := strings.Cut(v.Names[0], " ")
		if !twoWords {
			continue
		}
		i := slices.IndexFunc(groups, func(g Verb) bool { return g.Names[0] == first })
		if i < 0 {
			groups = append(groups, Verb{Names: []string{first}, Arguments: second})
			i = len(groups) - 1
		} else {
			groups[i].Arguments += "|" + second
		}
		groups[i].Summary = strings.ReplaceAll(groups[i].Arguments, "|", ", ")
	}
	return groups
}

func (m Manual) oneWordVerbs() []Verb {
	return slices.DeleteFunc(slices.Clone(m.Verbs), func(v Verb) bool { return strings.Contains(v.Names[0], " ") })
}

// argumentWords returns the words that a verb's first argument can be, if they are known.
func (m Manual) argumentWords(v Verb) (words []string) {
	first, _, _ := strings.Cut(v.Arguments, " ")
	switch {
	case strings.Contains(first, "|"):
		return strings.Split(strings.Trim(first, "[]"), "|")
	case v.Arguments == "[VERB]":
		for _, verb := range m.oneWordVerbs() {
			words = append(words, verb.Names...)
		}
	}
	return words
}

func (m Manual) flagsOf(v Verb) []Flag { return slices.Concat(v.Flags, m.Flags) }

// valueFlags are those of any verb, since a flag may come before its own.
func (m Manual) valueFlags() []Flag {
	flags := slices.Clone(m.Flags)
	for _, v := range m.Verbs {
		flags = append(flags, v.Flags...)
	}
	flags = slices.DeleteFunc(flags, func(f Flag) bool { return f.Value == "" })
	slices.SortStableFunc(flags, func(a, b Flag) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(flags, func(a, b Flag) bool { return a.Name == b.Name })
}

func flagNames(flags []Flag) (names []string) {
	for _, f := range flags {
		names = append(names, "--"+f.Name)
	}
	return names
}

// zshText and fishText make text safe between single quotes.
var (
	zshText  = strings.NewReplacer("`", "", "'", `'\''`, `\`, `\\`, "[", `\[`, "]", `\]`, ":", `\:`).Replace
	fishText = strings.NewReplacer("`", "", "'", `\'`, `\`, `\\`).Replace
)

const bashScript = `# Completion of tokend for bash. It never runs tokend.
_tokend() {
	local word verb='' flag='' ended='' arguments=0 flags='' words='' files=''
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		if [[ $flag ]]; then
			[[ $word == = ]] || flag='' # bash splits --flag=value in three
		elif [[ ! $ended && $word == -?* ]]; then
			case $word in
			--) ended=1 ;;
			{{valueFlags | names | join " | "}}) flag=$word ;;
			esac
{{- range groups}}
		elif [[ $verb == {{index .Names 0}} ]]; then
			verb+=" $word"
{{- end}}
		elif [[ $verb ]]; then
			arguments=$((arguments + 1))
		else
			verb=$word
		fi
	done

	case $verb in
	'') flags='{{names .Flags | join " "}} --version' words='{{range firstWords}}{{join " " .Names}} {{end}}' ;;
{{- range .Verbs}}
	'{{join "' | '" .Names}}') flags='{{flags . | names | join " "}}'
		{{- with words .}} words='{{join " " .}}'{{end}}{{if takesFile .}} files=1{{end}} ;;
{{- end}}
	esac

	if [[ $flag ]]; then
		words='' files=''
		case $flag in
{{- range valueFlags}}{{if .TakesFile}}
		--{{.Name}}) files=1 ;;
{{- else if .Choices}}
		--{{.Name}}) words='{{join " " .Choices}}' ;;
{{- end}}{{end}}
		esac
	elif [[ ! $ended && $2 == -* ]]; then
		words="$flags --help" files=''
	elif ((arguments > 0)); then
		words='' files=''
	fi

	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
	if [[ $files ]]; then
		compopt -o default
	fi
}
complete -F _tokend tokend
`

const zshScript = `#compdef tokend
# Completion of tokend for zsh. It never runs tokend.
{{- define "flag"}}'*--{{.Name}}{{if .Value}}={{end}}[{{zsh .Usage}}]
	{{- if .Value}}:{{zsh .Value}}:{{if .TakesFile}}_files{{else if .Choices}}({{join " " .Choices}}){{else}} {{end}}{{end}}'
{{- end}}
_tokend() {
	local curcontext=$curcontext state state_descr line
	local -A opt_args
	local -a common=({{range .Flags}}
		{{template "flag" .}}{{end}}
		'--help[print the help]'
	) verbs=({{range $verb := firstWords}}{{range .Names}}
		'{{.}}:{{zsh $verb.Summary}}'{{end}}{{end}}
	)
	_arguments -C $common '--version[print the version]' ':verb:->verb' '*:: :->rest' && return
	[[ $state == verb ]] && { _describe verb verbs; return }
{{range groups}}
	if [[ $words[1] == {{index .Names 0}} ]] && (( CURRENT > 2 )); then
		words=("$words[1,2]" "${(@)words[3,-1]}")
		(( CURRENT-- ))
	fi
{{end}}
	case $words[1] in
{{- range .Verbs}}
	'{{join "' | '" .Names}}')
		_arguments -S $common{{range .Flags}} \
			{{template "flag" .}}{{end}}
		{{- if words .}} ':argument:({{words . | join " "}})'
		{{- else if takesFile .}} ':file:_files'
		{{- else if .Arguments}} '*:id:()'{{end}}
		;;
{{- end}}
	esac
}
# The file can be sourced, as well as loaded from fpath.
if [[ $funcstack[1] == _tokend ]]; then _tokend "$@"; else compdef _tokend tokend; fi
`

const fishScript = `# Completion of tokend for fish. It never runs tokend.
{{- define "flag"}} -l {{.Name}} -d '{{fish .Usage}}'
	{{- if .TakesFile}} -r -F{{else if .Choices}} -x -a '{{join " " .Choices}}'{{else if .Value}} -x{{end}}
{{- end}}

# Succeeds if the verb and the arguments typed so far match a pattern.
function __tokend_after -a pattern
	set -l words
	set -l is_value
	for word in (commandline -opc)[2..-1]
		if test -n "$is_value"
			set is_value
		else if contains -- $word {{valueFlags | names | join " "}}
			set is_value 1
		else if not string match -q -- '-*' $word
			set -a words $word
		end
	end
	string match -qr -- "^$pattern\$" "$words"
end

complete -c tokend -f
complete -c tokend -l help -d 'print the help'
complete -c tokend -n '__tokend_after ""' -l version -d 'print the version'
{{- range .Flags}}
complete -c tokend{{template "flag" .}}
{{- end}}
{{- range firstWords}}
complete -c tokend -n '__tokend_after ""' -a '{{join " " .Names}}' -d '{{fish .Summary}}'
{{- end}}
{{- range .Verbs}}{{$verb := join "|" .Names}}
{{- if words .}}
complete -c tokend -n '__tokend_after "({{$verb}})"' -a '{{words . | join " "}}'
{{- else if takesFile .}}
complete -c tokend -n '__tokend_after "({{$verb}})"' -F
{{- end}}
{{- range .Flags}}
complete -c tokend -n '__tokend_after "({{$verb}})( .*)?"'{{template "flag" .}}
{{- end}}
{{- end}}
`
