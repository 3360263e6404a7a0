# Installs the compilers and libraries that C++ on GPUs is written with. Source it after lib.sh.

# wheel_folder NAME REQUIREMENT...: prints the folder that has those wheels' files, made on first use.
wheel_folder() {
  local folder=$CI_CACHE/wheels/$1
  once "$folder" unpack_wheels "$folder" "${@:2}" && echo "$folder"
}

unpack_wheels() {
  apt_install python3-pip && rm -rf "$1" &&
    python3 -m pip install --quiet --no-deps --only-binary :all: --root-user-action ignore --target "$1" "${@:2}"
}

# use_nvcc: puts nvcc on the path, and sets $cuda to its toolkit, which has the Thrust of CCCL 3.0.
use_nvcc() {
  apt_install g++
  cuda=$(wheel_folder cuda-13.0.88 nvidia-cuda-cccl==13.0.85 \
    nvidia-cuda-{nvcc,runtime,crt}==13.0.88 nvidia-nvvm==13.0.88)/nvidia/cu13
  PATH=$cuda/bin:$PATH
  # nvcc looks in lib64, which the wheels do not have.
  export LIBRARY_PATH=$cuda/lib${LIBRARY_PATH:+:$LIBRARY_PATH}
}

# use_hip: sets $hip to the command that compiles HIP for an MI200.
use_hip() {
  apt_install hipcc clang-15 rocm-device-libs
  hip=(clang++-15 -x hip --offload-arch=gfx90a --rocm-path=/usr
    "--hip-device-lib-path=$(dirname "$(dpkg -L rocm-device-libs | grep '/ockl\.bc$')")")
}

# use_rmm: sets $rmm_headers and $rmm_libraries to a compiler's arguments. RMM brings CCCL 3.5, and
# needs the toolkit of use_nvcc.
use_rmm() {
  local folder
  folder=$(wheel_folder rmm-26.10.0 librmm-cu13==26.10.0 rapids-logger==0.3.0)
  rmm_headers=(-isystem "$folder/librmm/include/rapids" -isystem "$folder/librmm/include"
    -isystem "$folder/rapids_logger/include" -isystem "$cuda/include")
  # librmm does not know where its logger is, so the program has to load that.
  rmm_libraries=("$folder/librmm/lib64/librmm.so" -Wl,--no-as-needed
    "$folder/rapids_logger/lib64/librapids_logger.so"
    "-Wl,-rpath,$folder/librmm/lib64:$folder/rapids_logger/lib64")
}
