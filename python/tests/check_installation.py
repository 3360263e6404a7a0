"""Checks an installed package, in an environment that has nothing else. .ci/steps/wheel runs it."""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

import moorage

package = Path(moorage.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert not importlib.metadata.requires("moorage")
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()

for name in set(moorage.__all__) - {"__version__"}:
    item = getattr(moorage, name)
    members = vars(item).items() if isinstance(item, type) else ()
    public = [member for key, member in members if key[0] != "_" and callable(member)]
    assert all(it.__doc__ for it in (item, *public)), name

pool = moorage.Pool("host", kind="host", limit="64MiB")
raw = pool.alloc(4096)
memoryview(raw)[:2] = b"ok"
assert raw.download(nbytes=2) == b"ok" and pool.stats().live == 4096

with tempfile.TemporaryDirectory() as folder:
    source = Path(folder, "extension.cpp")
    source.write_text(
        "#include <moorage.hpp>\nconst char *version() { return moorage_version(); }\n"
    )
    flags = ["-shared", "-fPIC", f"-I{moorage.get_include()}", "-Wl,--no-undefined"]
    subprocess.run(["c++", *flags, source, moorage.get_library(), "-o", f"{source}.so"], check=True)
print(f"moorage {moorage.__version__} works on Python {sys.version.split()[0]}")
