# shellcheck shell=bash
# Completes farblock's commands, flags and their words, all read from its own help.

_farblock() {
  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
  local command=("${COMP_WORDS[0]}") help commands word words=
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}" ""; do
    help=$("${command[@]}" --help 2>/dev/null)
    commands=$(sed -n '/^Commands:/,/^$/ s/^  \([a-z][a-z-]*\) .*/\1/p' <<<"$help")
    if [[ -z $word ]] || ! grep -qxF -- "$word" <<<"$commands"; then break; fi
    command+=("$word")
  done

  if [[ $previous == --+([a-z-]) ]] && grep -qE -- "^  \S*$previous(,\S+)? WORD" <<<"$help"; then
    words=$(grep -A1 -E -- "^  \S*$previous(,\S+)? WORD" <<<"$help" | grep -m1 ': ' |
      sed 's/.*: //; s/ (.*//; s/,//g')
  elif [[ $current == -* ]]; then
    words=$(grep -oE '^  -\S+' <<<"$help" | grep -oE -- '--[a-z][a-z0-9-]*')
  else
    words=$commands
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _farblock farblock
