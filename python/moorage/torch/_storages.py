"""`torch.UntypedStorage(size)`, which bypasses the CPU allocator unless it is given one.

`copy.deepcopy` and `pickle` make their tensors that way.
"""

import functools
from typing import Any

import torch

from moorage.torch import _shim


@functools.cache
def route_to_cpu_allocator() -> None:
    allocator, make = _shim.for_cpu().moorage_shim_cpu_allocator(), torch.UntypedStorage.__new__

    def make_with_allocator(cls: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if "allocator" not in options and (device is None or torch.device(device).type == "cpu"):
            options.pop("device", None)
            options["allocator"] = allocator
        return make(cls, *arguments, **options)

    torch.UntypedStorage.__new__ = staticmethod(make_with_allocator)
