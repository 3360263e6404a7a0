"""A model sleeps with its weights kept and its KV cache discarded, and wakes to the same output."""

import mmap
from pathlib import Path

import torch

import moorage

WIDTH, CONTEXT = 512, 32768


def report(state: str) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    print(f"{state}: {pages * mmap.PAGESIZE >> 20} MiB resident")


def generate(model: torch.nn.Module, cache: torch.Tensor) -> torch.Tensor:
    token = torch.ones(WIDTH)
    for step in range(16):
        query, cache[0, step], cache[1, step] = model(token).chunk(3)
        keys, values = cache[:, : step + 1]
        token = (keys @ query).softmax(0) @ values
    return token


def main() -> None:
    weights, kv = moorage.Pool("host", suspendable=True), moorage.Pool("host", suspendable=True)
    with moorage.torch.use(weights):
        model = torch.nn.Linear(WIDTH, 3 * WIDTH).requires_grad_(False)
    with moorage.torch.use(kv):
        cache = torch.zeros(2, CONTEXT, WIDTH)
    before = generate(model, cache)
    report("awake")

    weights.suspend()  # The copy is in host memory, so this saves memory only on a GPU.
    kv.suspend(keep=False)
    report("asleep")  # Touching a tensor of either pool now would crash, even to print it.

    weights.resume()
    kv.resume()
    cache.zero_()  # Its bytes are unspecified.
    report("woken")
    print("same output:", torch.equal(generate(model, cache), before))


if __name__ == "__main__":
    main()
