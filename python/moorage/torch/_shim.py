"""Building and loading the C++ shim in `shim/`, once for each PyTorch.

It is two libraries, so that CPU tensors need none of CUDA's headers.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import moorage

_SOURCES = Path(__file__).with_name("shim")
_TORCH = Path(torch.__file__).parent
# They lie beside the libraries: in the package for pip, and in the prefix for conda.
_HEADERS = (_TORCH / "lib/libc10.so").resolve().parents[1] / "include"
_OLDEST_TORCH = (2, 11)


@functools.cache
def for_cpu() -> ctypes.CDLL:
    """The CPU allocator, and what all three share."""
    shim = _load("cpu", ["blocks.cpp", "cpu.cpp"], ["-lc10"])
    shim.moorage_shim_begin_use.restype = ctypes.c_void_p
    shim.moorage_shim_cpu_allocator.restype = ctypes.c_void_p
    return shim


@functools.cache
def for_cuda() -> ctypes.CDLL:
    """The pinned and CUDA allocators."""
    if not has_cuda():
        raise moorage.Unsupported(f"PyTorch {torch.__version__} was not built for CUDA")
    libraries = [for_cpu()._name, "-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10"]
    headers = [f"-isystem{folder}" for folder in _cuda_headers()]
    return _load("cuda", ["pinned.cpp", "cuda.cpp"], libraries, headers)


def has_cuda() -> bool:
    return torch.version.cuda is not None


def call(function: "ctypes._NamedFuncPointer", *arguments: object) -> None:
    """Calls one of the functions that give null, or why they failed."""
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
        raise moorage.Error(failure.decode(errors="replace"))


def address_of(function: "ctypes._NamedFuncPointer") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _cuda_headers() -> list[Path]:
    """PyTorch's own wheels come first. They lack `crt/`, which Triton's has."""
    packages = _TORCH.parent
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    nvcc = shutil.which("nvcc")
    folders = [
        packages / "nvidia" / f"cu{str(torch.version.cuda).split('.')[0]}" / "include",
        *(packages / "nvidia" / part / "include" for part in ("cuda_runtime", "cuda_nvcc")),
        *Path(sys.prefix).glob("targets/*/include"),
        *(Path(toolkit, "include") for toolkit in toolkits if toolkit),
        *([Path(nvcc).resolve().parents[1] / "include"] if nvcc else []),
        packages / "triton/backends/nvidia/include",
    ]
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        if not any((folder / header).exists() for folder in [*folders, Path("/usr/include")]):
            raise moorage.Unavailable(
                f"moorage.torch needs CUDA's header {header}: run "
                f"`pip install 'nvidia-cuda-crt=={torch.version.cuda}.*'`, or set CUDA_HOME"
            )
    return [folder for folder in folders if folder.is_dir()]


def _cache_folder() -> Path:
    if chosen := os.environ.get("MOORAGE_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "moorage")


def _load(
    part: str, sources: list[str], libraries: list[str], headers: list[str] | None = None
) -> ctypes.CDLL:
    if torch.__version__ < _OLDEST_TORCH:
        raise moorage.Unsupported(f"moorage.torch needs PyTorch 2.11, not {torch.__version__}")
    arguments = [
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-DNDEBUG"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{folder}" for folder in (_SOURCES, moorage.get_include())),
        f"-isystem{_HEADERS}",
        *(headers or []),
        # As one unit, PyTorch's headers are read once.
        *(argument for source in sources[:-1] for argument in ("-include", str(_SOURCES / source))),
        str(_SOURCES / sources[-1]),
        moorage.get_library(),
        f"-L{_TORCH / 'lib'}",
        *libraries,
    ]
    digest = hashlib.sha256(repr((arguments, torch.version.git_version)).encode())
    for file in [*sorted(_SOURCES.iterdir()), Path(moorage.get_include(), "moorage.h")]:
        digest.update(file.read_bytes())
    library = _cache_folder() / f"torch-{torch.__version__}-{part}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        _build(library, arguments)
    try:
        return ctypes.CDLL(str(library))
    except OSError as cause:
        raise moorage.Unavailable(f"delete {library}, which does not load: {cause}") from cause


def _build(library: Path, arguments: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise moorage.Unavailable(
            f"moorage.torch needs a C++20 compiler, and there is no {shlex.join(compiler)}: "
            "install g++, or set CXX"
        )
    if not (_HEADERS / "c10/core/Allocator.h").exists():
        raise moorage.Unavailable(f"moorage.torch needs PyTorch's headers, in {_HEADERS}")
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as cause:
        reason = f"moorage.torch cannot write its cache, so set MOORAGE_CACHE_DIR: {cause}"
        raise moorage.Unavailable(reason) from cause
    # The ranks of a job may all be building it, and none must load half a file.
    with scratch as folder:
        built = Path(folder, library.name)
        command = [*compiler, *arguments, "-o", str(built)]
        outcome = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if outcome.returncode != 0:
            raise moorage.Unavailable(
                f"moorage.torch does not compile against PyTorch {torch.__version__}:\n"
                f"{shlex.join(command)}\n{outcome.stderr[:4000]}"
            )
        built.replace(library)
