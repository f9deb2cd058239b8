# shellcheck shell=bash
# What the suites share for installing what they need, for their temporary files, and for starting pytest.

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

# compile_java CLASSPATH OUTPUT SOURCE...
compile_java() {
  rm -rf "$2"
  # The `path` warnings are about the manifests of other people's jars.
  javac -J-XX:TieredStopAtLevel=1 --release 17 -encoding UTF-8 -proc:none -parameters -Xlint:all,-path -Werror \
    -cp "$1" -d "$2" "${@:3}"
}

# run_kafka_tests REPOSITORY PYTEST_INI FOLDER [PYTEST_ARGUMENT...]
run_kafka_tests() {
  local build=$1/target/ci/kafka
  local arguments=(--config-file "$2" "--millrace=${CARGO_TARGET_DIR:-$1/target}/debug/millrace" "$3")
  shift 3
  # pytest would take the value of an option that it does not know yet for a folder of tests.
  while (($#)); do
    case $1 in
    --broker | --millrace | --junit | --kafka | --seed | --seeds)
      arguments+=("$1=${2?$1 needs a value}")
      shift
      ;;
    *) arguments+=("$1") ;;
    esac
    shift
  done
  export PYTHONPYCACHEPREFIX=$build/pycache PYTHONUTF8=1
  use_own_temporary_root
  "$build/venv/bin/pytest" --override-ini "cache_dir=$build/pytest-cache" "${arguments[@]}"
}
