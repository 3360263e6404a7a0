# Builds and runs C and C++ programs against an installed library. Source it after lib.sh.

use_c_tools() { apt_install gcc g++ libc6-dev make cmake pkg-config python3; }

# build_program PREFIX FILE [ARGUMENT...]: compiles one C or C++ file by pkg-config, and prints the
# program's path. Further arguments go to the compiler.
build_program() {
  local program=$1/programs/${2##*/} compiler=(cc -std=c11)
  program=${program%.*}_${program##*.}
  [[ $2 == *.c ]] || compiler=(c++ -std=c++17 -Wshadow -Wconversion -Wold-style-cast)
  mkdir -p "${program%/*}"
  # shellcheck disable=SC2046
  "${compiler[@]}" -g -pthread -Wall -Wextra -Wpedantic -Werror -o "$program" "$2" "${@:3}" \
    $(PKG_CONFIG_PATH=$1/lib/pkgconfig pkg-config --cflags --libs moorage) -Wl,-rpath,"$1/lib" &&
    echo "$program"
}

# run_c_program PREFIX FILE RUNNER...: builds one file, and runs it on the simulator under RUNNER.
run_c_program() {
  local program
  echo "${2##*/}"
  program=$(build_program "$1" "$2")
  MOORAGE_DEVICE=sim "${@:3}" "$program"
}

# run_cmake_project PREFIX FOLDER: builds the folder's CMake project, and runs its programs.
run_cmake_project() {
  local build
  build=$(mktemp -d -p "$1")
  cmake -S "$2" -B "$build" -DCMAKE_PREFIX_PATH="$1" >/dev/null
  cmake --build "$build" --parallel >/dev/null
  echo containers && MOORAGE_DEVICE=sim "$build/containers"
  echo pools_static && "$build/pools_static"
}
