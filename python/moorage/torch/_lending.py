"""Loans of tensors."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import torch

import moorage
from moorage import _waiting
from moorage.torch import _allocators, _shim


class _Range(NamedTuple):
    """What the extension needs to find a tensor's buffer."""

    visit: int
    address: int
    nbytes: int


class _Lending:
    def __init__(self, tensors: torch.Tensor | Iterable[torch.Tensor], stream: object) -> None:
        self.is_batch = not isinstance(tensors, torch.Tensor)
        every = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        for tensor in every:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"lend() takes tensors, not {type(tensor).__name__}")
            if tensor.layout != torch.strided or not tensor.is_contiguous() or not tensor.numel():
                raise moorage.InvalidArgument("a tensor to lend is contiguous, and not empty")
        visit = _shim.address_of(_shim.for_cpu().moorage_shim_visit)
        self.ranges = [_Range(visit, tensor.data_ptr(), tensor.nbytes) for tensor in every]
        self.storages = [tensor.untyped_storage() for tensor in every]
        gpus = {tensor.device for tensor in every if tensor.is_cuda}
        streams = [stream] if stream is not None else map(torch.cuda.current_stream, gpus)
        self.earlier_work = [moorage.Stream.wrap(stream).fence() for stream in streams]

    def finish(self, loan: moorage.Loan) -> moorage.Loan:
        # Moorage holds only the segment then, and PyTorch would give the bytes to another tensor.
        if "cuda" not in _allocators.installed:
            storages = [storage for storage in self.storages if storage.device.type == "cuda"]
            for storage in storages:
                _shim.for_cuda().moorage_shim_fix_size(ctypes.c_void_p(storage._cdata))
            loan._keep(storages)
        return loan


def lend(
    tensors: torch.Tensor | Iterable[torch.Tensor], access: str = "read", *, stream: object = None
) -> moorage.Loan:
    """Lends a contiguous tensor or view that Moorage placed, or several as a batch.

    It blocks until the work that `stream` has so far is over: by default, that of the current
    stream. The memory is not reused before the ticket is completed, even if the tensors are
    dropped. PyTorch does not know of the loan, so keep your own work out of its way.
    """
    it = _Lending(tensors, stream)
    return it.finish(_waiting.lend(it.ranges, access, it.is_batch, it.earlier_work))


async def lend_async(
    tensors: torch.Tensor | Iterable[torch.Tensor], access: str = "read", *, stream: object = None
) -> moorage.Loan:
    """As `lend`, for `await`. Cancelling it lends nothing."""
    it = _Lending(tensors, stream)
    return it.finish(await _waiting.lend_async(it.ranges, access, it.is_batch, it.earlier_work))
