"""The Python package beside its peers, in one run. `scripts/bench-python` installs those.

python run.py [PREFIX...]
"""

import ctypes.util
import json
import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy

import moorage

ALLOC_ROUNDS, LOOP_ROUNDS = 11, 5
# Each has a process of its own, since an allocator lasts and so does a peak.
WORKLOADS = {
    "cpu-training": LOOP_ROUNDS,
    "cpu-decoding": LOOP_ROUNDS,
    "pinned": 1,
    "gpu-training": 1,
    "gpu-empty": 1,
}


def compare_alloc(size: int) -> None:
    names = {"alloc": moorage.Pool("host").alloc, "empty": numpy.empty, "uint8": numpy.uint8}
    calls = (f"alloc({size})", f"empty({size}, uint8)")
    timers = [timeit.Timer(call, globals=names) for call in calls]
    rounds = [[timer.timeit(20_000) / 20_000 for timer in timers] for _ in range(ALLOC_ROUNDS + 1)]
    ours, theirs = (statistics.median(times) * 1e9 for times in zip(*rounds[1:], strict=True))
    print(
        f"alloc-{size}: Moorage {ours:.0f} ns, numpy.empty {theirs:.0f} ns: {theirs / ours:.2f} times the speed"
    )


def run_workload(name: str, arguments: list[str], preload: str | None) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), name, *arguments]
    environment = os.environ | ({"LD_PRELOAD": preload} if preload else {})
    figures: dict[str, float] = json.loads(subprocess.check_output(command, env=environment))
    return figures


def compare_workload(name: str) -> None:
    sides: dict[str, tuple[list[str], str | None]] = {
        "PyTorch": ([], None),
        "Moorage": (["--moorage"], None),
    }
    if name.startswith("cpu") and (tcmalloc := ctypes.util.find_library("tcmalloc_minimal")):
        sides["tcmalloc"] = ([], tcmalloc)
    elif name.startswith("cpu"):
        print(f"{name}: tcmalloc is not installed")
    rounds = [
        {side: run_workload(name, *sides[side]) for side in sides} for _ in range(WORKLOADS[name])
    ]
    results = [figures.pop("result") for each in rounds for figures in each.values()]
    # A GPU adds up gradients in no fixed order.
    if not numpy.allclose(results, results[0], rtol=1e-3 if name.startswith("gpu") else 0, atol=0):
        sys.exit(f"{name}: the allocators gave different results: {results}")
    medians = {
        side: {
            key: statistics.median(each[side][key] for each in rounds) for key in rounds[0][side]
        }
        for side in sides
    }
    for side, figures in medians.items():
        line = ", ".join(f"{key} {value:.6g}" for key, value in figures.items())
        if "seconds" in figures and side != "PyTorch":
            speed = medians["PyTorch"]["seconds"] / figures["seconds"]
            peak = figures["peak MiB"] / medians["PyTorch"]["peak MiB"]
            line += f": {speed:.2f} times the speed, {peak:.3f} times the peak"
        print(f"{name}: {side}: {line}", flush=True)


def main() -> None:
    prefixes = tuple(sys.argv[1:]) or ("alloc", "cpu")
    for size in (64, 4096, 1 << 20, 64 << 20):
        if f"alloc-{size}".startswith(prefixes):
            compare_alloc(size)
    for name in WORKLOADS:
        if name.startswith(prefixes):
            compare_workload(name)


if __name__ == "__main__":
    main()
