# shellcheck shell=bash
# Sourced by the test scripts.

# Installs those of the named Debian packages that are missing.
install_packages() {
  local name missing=() sudo=()
  if ! command -v dpkg-query >/dev/null; then
    echo "$0: not a Debian system; make sure that you have the equivalents of: $*" >&2
    return
  fi
  for name; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >&2
}
