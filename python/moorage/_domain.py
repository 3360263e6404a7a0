"""Domains that are written in Python."""

from abc import ABC, abstractmethod
from typing import Any

from moorage._records import Span


class Domain(ABC):
    """A transport of your own, with which a pool registers all its memory.

    The pool calls it on whichever thread makes it grow, shrink, sleep or wake, and is locked
    meanwhile. A key opens a whole span, so peers must touch only what is on loan to them.
    The pool keeps it alive unseen by the garbage collector, so refer to the pool only through
    `weakref.proxy`, or neither is ever freed.
    """

    name: str = "python"
    """The name of its keys in descriptors."""
    access: str = "read-write"
    """The most that loans let peers do, or "local" if it has no peers."""
    allows_overlap: bool = False
    """Whether registrations may overlap. Not if the transport finds them by address."""

    @abstractmethod
    def register(self, span: Span) -> Any:
        """Registers a span without changing its bytes, and returns what `deregister` will get.

        Raise `MemoryError` if it could succeed once the pool has given other memory back.
        """

    @abstractmethod
    def deregister(self, registration: Any) -> None:
        """Ends a registration. If it raises, that memory is never released.

        After a Ctrl-C has cut it short, it is called once more.
        """

    def key(self, registration: Any) -> bytes:
        """What a peer needs to reach the span, in at most 65,535 bytes."""
        return b""


def register_with_key(domain: Domain, span: Span) -> tuple[Any, bytes]:
    """Leaves nothing registered if it fails."""
    registration = domain.register(span)
    try:
        return registration, bytes(memoryview(domain.key(registration)))
    except BaseException:
        domain.deregister(registration)
        raise
