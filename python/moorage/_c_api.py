"""Where a C or C++ extension finds the C API that shares its pools with Python."""

from pathlib import Path

from moorage import _native


def get_include() -> str:
    """The folder that holds `moorage.h` and `moorage.hpp`."""
    return str(Path(__file__).with_name("include"))


def get_library() -> str:
    """The file to link with. Import `moorage` before you load a library that is linked with it."""
    return _native.__file__
