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
class Debts:
    """What a `Peer` owes at one moment."""

    tickets: int
    dropped: int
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
