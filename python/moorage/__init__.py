"""The memory layer for programs that move data between GPUs, CPUs and network cards.

Start with `Pool`. The modules `moorage.torch`, `moorage.cupy` and `moorage.nixl` join it to those
libraries, and are imported when you first name them.
"""

import atexit
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from moorage import _native
from moorage._batch import Batch
from moorage._c_api import get_include, get_library
from moorage._domain import Domain
from moorage._errors import (
    Abandoned,
    Busy,
    DriverError,
    Error,
    Forked,
    InvalidArgument,
    NotViewable,
    OutOfMemory,
    Recalled,
    Suspended,
    Timeout,
    Unavailable,
    Unsupported,
)
from moorage._native import (
    Budget,
    Buffer,
    CaptureScope,
    Descriptor,
    Fence,
    ListDescriptor,
    Loan,
    Peer,
    Pool,
    Stream,
    Ticket,
    Use,
    __version__,
    collect,
    import_buffer,
)
from moorage._records import Census, Debts, OpenLoan, PendingOnStream, Span, Stats

if TYPE_CHECKING:
    from moorage import cupy as cupy
    from moorage import nixl as nixl
    from moorage import torch as torch

__all__ = [
    "Abandoned",
    "Batch",
    "Budget",
    "Buffer",
    "Busy",
    "CaptureScope",
    "Census",
    "Debts",
    "Descriptor",
    "Domain",
    "DriverError",
    "Error",
    "Fence",
    "Forked",
    "InvalidArgument",
    "ListDescriptor",
    "Loan",
    "NotViewable",
    "OpenLoan",
    "OutOfMemory",
    "Peer",
    "PendingOnStream",
    "Pool",
    "Recalled",
    "Span",
    "Stats",
    "Stream",
    "Suspended",
    "Ticket",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "Use",
    "__version__",
    "collect",
    "get_include",
    "get_library",
    "import_buffer",
]

atexit.register(_native.prepare_to_exit)


def __getattr__(name: str) -> ModuleType:
    if name in ("cupy", "nixl", "torch"):
        return importlib.import_module(f"moorage.{name}")
    raise AttributeError(f"module 'moorage' has no attribute {name!r}")
