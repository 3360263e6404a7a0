import pytest

import moorage
from moorage.torch import _shim


@pytest.fixture
def build(monkeypatch, tmp_path):
    _shim.for_cpu()
    monkeypatch.setenv("MOORAGE_CACHE_DIR", str(tmp_path / "cache"))
    return _shim.for_cpu.__wrapped__


def test_a_shim_that_is_cached_needs_no_compiler(monkeypatch):
    built = _shim.for_cpu()._name
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _shim.for_cpu.__wrapped__()._name == built


def test_what_is_missing_is_named(build, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(moorage.Unavailable, match="there is no no-such-compiler"):
        build()
    monkeypatch.setenv("CXX", "c++ -fno-such-flag")
    with pytest.raises(moorage.Unavailable, match="(?s)does not compile.*error.*no-such-flag"):
        build()
    assert not list((tmp_path / "cache").iterdir())
    monkeypatch.setenv("MOORAGE_CACHE_DIR", "/dev/null/cache")
    with pytest.raises(moorage.Unavailable, match="set MOORAGE_CACHE_DIR"):
        build()
    monkeypatch.setattr(_shim, "_HEADERS", tmp_path)
    with pytest.raises(moorage.Unavailable, match="needs PyTorch's headers"):
        build()


def test_another_pytorch_gets_another_shim(monkeypatch):
    _shim.for_cpu()
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("torch.version.git_version", "another")
    with pytest.raises(moorage.Unavailable, match="compiler"):
        _shim.for_cpu.__wrapped__()


def test_a_build_without_cuda_refuses_its_allocators(monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    with pytest.raises(moorage.Unsupported, match="not built for CUDA"):
        moorage.torch.install(cpu=True, pinned=True)
    with pytest.raises(moorage.InvalidArgument):
        moorage.torch.default_pool("cpu")
