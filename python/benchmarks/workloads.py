"""One PyTorch workload under one allocator, for `run.py`. It prints its figures as JSON.

    python workloads.py WORKLOAD [--moorage]

The two loops were made to allocate heavily. Where arithmetic dominates, an allocator matters less.
"""

import json
import random
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import moorage

Figures = dict[str, float]


def training(device: str, batch: int, steps: int) -> float:
    """A small transformer, on sequences whose length changes with each step."""
    width, words = 64, 4096
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(words, width), nn.TransformerEncoder(layer, 2), nn.Linear(width, words)
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        tokens = torch.randint(words, (batch, random.randint(128, 256)), device=device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.detach())


def decoding() -> float:
    """Attention for one token at a time, over a cache that is copied as it grows."""
    batch, heads, size, prompt = 8, 8, 64, 128
    caches = [[torch.randn(batch, heads, prompt, size) for _ in "kv"] for _ in range(4)]
    token = torch.randn(batch, heads, 1, size)
    for _ in range(150):
        for cache in caches:
            cache[:] = keys, values = [torch.cat([past, token], dim=2) for past in cache]
            token = (token @ keys.transpose(2, 3) / size).softmax(dim=3) @ values
    return float(token.sum())


def small_cuda_tensors() -> float:
    sizes = [random.randint(1, 1 << 18) for _ in range(1000)]
    return float(sum(torch.empty(size, device="cuda").numel() for size in sizes * 300))


def timed(loop: Callable[[], float]) -> Figures:
    faults, start = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, time.perf_counter()
    result = loop()
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    return {
        "result": result,
        "seconds": seconds,
        "faults": usage.ru_minflt - faults,
        "peak MiB": usage.ru_maxrss / 1024,
    }


def timed_on_gpu(loop: Callable[[], float]) -> Figures:
    """The first run loads the kernels."""
    loop()
    return timed(loop) | {"peak MiB": torch.cuda.max_memory_reserved() / (1 << 20)}


def pinning() -> Figures:
    torch.cuda.init()
    sizes = [random.randint(1 << 20, 100 << 20) for _ in range(50)]
    tensors = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    return {"result": len(tensors), "pinned over asked": pinned / sum(sizes)}


WORKLOADS: dict[str, Callable[[], Figures]] = {
    "cpu-training": lambda: timed(lambda: training("cpu", batch=16, steps=8)),
    "cpu-decoding": lambda: timed(decoding),
    "pinned": pinning,
    "gpu-training": lambda: timed_on_gpu(lambda: training("cuda", batch=256, steps=50)),
    "gpu-empty": lambda: timed_on_gpu(small_cuda_tensors),
}

if __name__ == "__main__":
    name = sys.argv[1]
    if "--moorage" in sys.argv:
        moorage.torch.install(cpu=name.startswith("cpu"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    # An optimizer's first step imports much of PyTorch.
    torch.optim.SGD([torch.empty(1)], lr=0).step()
    print(json.dumps(WORKLOADS[name]()))
