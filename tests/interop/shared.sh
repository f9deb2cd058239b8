# shellcheck shell=bash
# What the suites share for installing what they need, and for their temporary files.

apt_get() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" "$@"
}

# require PROGRAM DEBIAN_PACKAGE
require() {
  ! command -v "$1" >/dev/null || return 0
  if ! command -v apt-get >/dev/null; then
    echo "$1 is missing; install it and run this again" >&2
    exit 1
  fi
  apt_get update
  apt_get install --yes --no-install-recommends "$2"
}

# install_python_packages REQUIREMENTS VENV
install_python_packages() {
  ! cmp -s "$1" "$2/requirements.txt" || return 0
  python3 -m venv "$2"
  "$2/bin/pip" install --quiet --disable-pip-version-check --requirement "$1"
  cp "$1" "$2/requirements.txt"
}

# At its end, pytest deletes the temporary folders of every other run that shares its root, running or not.
use_own_temporary_root() {
  PYTEST_DEBUG_TEMPROOT=$(mktemp -d)
  export PYTEST_DEBUG_TEMPROOT
  trap 'rm -rf "$PYTEST_DEBUG_TEMPROOT"' EXIT
}
