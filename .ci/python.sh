# Python environments for the package's tests. Source it after lib.sh. Each `python_with` prints an interpreter.

# pip_python NAME REQUIREMENT...: a virtual environment, made on first use.
pip_python() {
  local prefix=$CI_CACHE/$1
  once "$prefix" make_environment "$prefix" "${@:2}" && echo "$prefix/bin/python"
}

make_environment() {
  apt_install python3-venv && python3 -m venv "$1" && "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# The system's Python, with no PyTorch.
python_with_numpy() { pip_python python-numpy numpy pytest 'maturin>=1.17,<2' mypy; }

python_with_cpu_torch() {
  local prefix
  prefix=$(conda_prefix torch-cpu python=3.13 pytorch-cpu=2.14 numpy pip pytest) && echo "$prefix/bin/python"
}

# python_with_cuda_torch RELEASE: 3 GB to fetch. The runtime's wheel lacks some of CUDA's headers.
python_with_cuda_torch() {
  local -A cuda=([2.11]=13.0 [2.16]=13.2)
  pip_python "torch-$1" "torch==$1.*" "nvidia-cuda-crt==${cuda[$1]}.*" numpy pytest
}

# run_pytest PYTHON... -- FOLDER...: each folder of python/tests in a process of its own, since install() lasts.
run_pytest() {
  local python=()
  while [ "$1" != -- ]; do python+=("$1") && shift; done
  for folder in "${@:2}"; do
    MOORAGE_CACHE_DIR=$CI_CACHE/shims timeout 900 "${python[@]}" -m pytest --quiet "python/tests/$folder"
  done
}
