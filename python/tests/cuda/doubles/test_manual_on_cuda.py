"""The manual's examples that need PyTorch's CUDA build."""

from support import examples_of, run_python

import moorage


def test_the_job_runs_out_of_memory_and_leaves_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = examples_of("docs/command-line.md")[0]
    code = f"import torch\ntry: exec({job!r})\nexcept torch.OutOfMemoryError: print('ran out')"
    assert run_python(code, MOORAGE_DOUBLE_MEMORY="4GiB") == "ran out\n"
    assert (tmp_path / "oom.pickle").stat().st_size > 0


def test_the_c_library_supplies_a_mem_pool():
    example = examples_of("docs/c-and-pytorch.md")[0]
    example = example.replace("libmoorage.so", str(moorage.get_library()))
    assert run_python(f"import torch\n{example}print(cache.numel())") == f"{1 << 30}\n"
