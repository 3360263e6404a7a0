"""The package's exceptions. After any of them, live buffers are as they were."""


class Error(Exception):
    """The base of all Moorage's exceptions."""


class OutOfMemory(Error, MemoryError):
    """A pool found no room, even after reclaiming all that it could.

    The figures are bytes, and None where a driver or a domain refused by itself.
    """

    requested: int | None = None
    live: int | None = None
    pending: int | None = None
    quarantined: int | None = None
    reserved: int | None = None
    largest_gap: int | None = None
    limit: int | None = None
    """The pool's or its budget's, if one of them was met."""


class InvalidArgument(Error, ValueError):
    """An argument makes no sense."""


class Unavailable(Error):
    """A device, a library or a tool is missing from this machine."""


class Unsupported(Error):
    """This memory, pool or library cannot do that."""


class NotViewable(Unsupported, BufferError):
    """The memory has no view of the kind that was asked for."""


class Busy(Error):
    """A view, a use or a loan is in the way."""


class Suspended(Error):
    """The pool is asleep."""


class Timeout(Error, TimeoutError):
    """A wait ran out of time."""


class Abandoned(Error):
    """A ticket was dropped uncompleted, so its memory is never reused."""


class Recalled(Error):
    """A loan's peer was recalled, so its transfer may have been cut short."""


class DriverError(Error):
    """A driver, a system call or a domain failed."""


class Forked(Error):
    """The object belongs to the parent of this process."""


# Tracebacks then show the names that programs use.
for _class in (Error, NotViewable, *Error.__subclasses__()):
    _class.__module__ = "moorage"
