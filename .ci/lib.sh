# Shared by the steps in .ci/steps. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Downloads that outlive one run.
CI_CACHE=${MOORAGE_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/moorage-ci}
mkdir -p "$CI_CACHE"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

apt_update() { as_root flock "$CI_CACHE/apt.lock" apt-get update -qq; }

# apt_install PACKAGE...: installs the Debian packages that are missing.
apt_install() {
  local package missing=()
  for package in "$@"; do
    dpkg-query -Wf '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} = 0 ] && return
  apt_update
  as_root flock "$CI_CACHE/apt.lock" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# once FOLDER COMMAND...: runs the command that fills a folder of the cache, unless that is done. Steps run
# side by side, and so wait for each other here.
once() {
  [ -e "$1/.complete" ] || (
    flock 9
    [ -e "$1/.complete" ] || { "${@:2}" >&2 && touch "$1/.complete"; }
  ) 9>"$CI_CACHE/fill.lock"
}

# conda_prefix NAME SPEC...: prints the folder of a conda-forge environment, made on first use.
conda_prefix() {
  local prefix=$CI_CACHE/conda/$1
  shift
  once "$prefix" micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" || return
  echo "$prefix"
}

# cargo_tool NAME VERSION: puts a tool from crates.io on the path, built on first use.
cargo_tool() {
  local root=$CI_CACHE/tools/$1-$2
  [ -x "$root/bin/$1" ] || cargo install --quiet --locked --debug --root "$root" "$1" --version "$2"
  PATH=$root/bin:$PATH
}
