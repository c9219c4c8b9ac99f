# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the source tree.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
PATH=$PATH:/usr/sbin:/sbin
unset VIRTUAL_ENV # The tests and the Debian package need a build for the system's Python.

die() {
  echo "$0: $*" >&2
  exit 1
}

# stage NAME COMMAND...: runs the command, and says how long it took.
stage() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@"
  echo "== $name took $((SECONDS - start)) s"
}

# check NAME COMMAND...: a stage after whose failure the script goes on, so that one run shows all
# there is to fix. `set -e` does not hold within it. The script must end with end_checks.
failed=()
check() { stage "$1" note_failure "$@"; }
note_failure() { "${@:2}" || failed+=("$1"); }
end_checks() { ((${#failed[@]} == 0)) || die "failed:$(printf '\n  %s' "${failed[@]}")"; }

# install_packages LIST...: installs what is missing of the lists in scripts/packages.
install_packages() {
  local list package wanted=() missing=() as_root=()
  for list; do
    mapfile -t -O "${#wanted[@]}" wanted < <(grep -vE '^(#|$)' "scripts/packages/$list.txt")
  done
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian. Going on, in the hope that the like of these is here: ${wanted[*]}" >&2
    return
  fi
  for package in "${wanted[@]}"; do
    # shellcheck disable=SC2016
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local install=(apt-get install -y --no-install-recommends "${missing[@]}")
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null || ! sudo true; then
      die "packages are missing. Run this as root, then try again:
  apt-get update && ${install[*]}"
    fi
    as_root=(sudo)
  fi
  # One unreachable source need not stop the others' packages.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" -qq
}

# build PRESET: waits first for another script that is building the same.
build() {
  mkdir -p build
  {
    flock 9
    cmake --preset "$1" --log-level=WARNING >/dev/null 9>&-
    cmake --build --preset "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" 9>&-
  } 9>"build/$1.lock"
}
