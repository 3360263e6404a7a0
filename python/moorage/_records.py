"""Plain data that the extension hands out. It fills the fields in their order."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    """A pool's figures at one moment. Sizes are in bytes, and count whole blocks."""

    live: int
    """In buffers and tensors."""
    pending: int
    """Dropped, and not yet known to be finished with by a stream, a graph or a transfer."""
    quarantined: int
    """Never to be reused, as after a ticket was abandoned."""
    cached: int
    """Idle in threads' caches."""
    reserved: int
    """Held from the driver."""
    suspended: int
    """What a pool that is asleep needs to wake, at most."""
    peak_live: int
    """The most that `live` has been. It may be too high by what threads' caches can hold."""
    peak_reserved: int
    """The most that `reserved` has been."""
    largest_gap: int
    """The largest free run."""
    allocations: int
    """The buffers handed out."""
    cache_hits: int
    """The allocations that a thread's cache served."""
    driver_calls: int
    """The calls that got or released memory."""
    registrations: int
    """The registrations made with domains."""


@dataclass(frozen=True, slots=True)
class PendingOnStream:
    """The dropped bytes on which one stream is not yet known to have finished."""

    stream: int
    """The stream's `id`."""
    raw: int
    """The driver's handle, such as the `cuda_stream` of one of PyTorch's streams."""
    nbytes: int


@dataclass(frozen=True, slots=True)
class OpenLoan:
    """A loan that has neither ended nor been abandoned."""

    nbytes: int
    age: float
    """In seconds."""
    is_left_to_peer: bool
    """Whether its ticket was dropped, so that only the `Peer` that owes it can end it."""


@dataclass(frozen=True, slots=True)
class Census:
    """What holds a pool's memory at one moment.

    Each byte of `reserved` and `suspended` is counted once, as live, cached, free, pending or
    quarantined.
    """

    reserved: int
    """Held from the driver."""
    suspended: int
    """What a pool that is asleep needs to wake, at most."""
    live: int
    """In buffers and tensors."""
    cached: int
    """Idle in threads' caches."""
    free: int
    """Idle anywhere else."""
    pending_on_streams: tuple[PendingOnStream, ...]
    """Dropped, and waiting for a stream, with the most bytes first."""
    pending_on_tickets: int
    """Dropped, and waiting for a ticket or a graph."""
    quarantined_by_tickets: int
    """Behind abandoned tickets, or other work whose end nobody can tell."""
    quarantined_by_streams: int
    """Behind streams that have failed."""
    quarantined_by_driver: int
    """What the driver would not take back, or a domain would not let go."""
    loans: tuple[OpenLoan, ...]
    """The oldest first. Their bytes are among the live or the pending ones."""


@dataclass(frozen=True, slots=True)
class Debts:
    """What a `Peer` owes at one moment."""

    tickets: int
    left_to_peer: int
    """How many of those only the peer's own methods can still end."""
    nbytes: int
    oldest: float | None
    """For how many seconds it has owed the oldest."""


@dataclass(frozen=True, slots=True)
class Span:
    """A run of memory that a `Domain` is to register."""

    address: int
    nbytes: int
    device: str
    kind: str
