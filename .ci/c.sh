# Builds and runs C and C++ programs against an installed library. Source it after lib.sh.

use_c_tools() { apt_install gcc g++ libc6-dev make cmake pkg-config python3; }

# run_c_program PREFIX FILE RUNNER...: compiles one C file by pkg-config, and runs it under RUNNER.
run_c_program() {
  local program=$1/programs/$(basename "$2" .c)
  mkdir -p "${program%/*}"
  echo "${program##*/}"
  # shellcheck disable=SC2046
  cc -std=c11 -g -Wall -Wextra -Wpedantic -Werror -o "$program" "$2" \
    $(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs moorage)
  MOORAGE_DEVICE=sim LD_LIBRARY_PATH=$1/lib "${@:3}" "$program"
}

# run_c_programs PREFIX FOLDER RUNNER...: each C file of the folder, and then its CMake project.
run_c_programs() {
  local file build
  for file in "$2"/*.c; do
    run_c_program "$1" "$file" "${@:3}"
  done
  build=$(mktemp -d -p "$1")
  cmake -S "$2" -B "$build" -DCMAKE_PREFIX_PATH="$1" >/dev/null
  cmake --build "$build" --parallel >/dev/null
  echo containers && MOORAGE_DEVICE=sim "${@:3}" "$build/containers"
  echo pools_static && "${@:3}" "$build/pools_static"
}
