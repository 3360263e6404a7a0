"""Pools that register themselves with a NIXL agent of yours. It imports nothing of NIXL's."""

import itertools
import secrets
import struct
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import moorage

__all__ = ["Domain", "Remote"]

_HEADER = struct.Struct("<BQQQQH")
_KEY_VERSION = 1


class _Key(NamedTuple):
    owner: int
    """Tells an agent's domain from an earlier one that had the same name."""
    serial: int
    address: int
    nbytes: int
    agent: str
    metadata: bytes

    def to_bytes(self) -> bytes:
        name = self.agent.encode()
        return _HEADER.pack(_KEY_VERSION, *self[:4], len(name)) + name + self.metadata

    @classmethod
    def from_bytes(cls, data: bytes) -> "_Key":
        if len(data) < _HEADER.size or data[0] != _KEY_VERSION:
            raise moorage.InvalidArgument("the NIXL key is not one that this release reads")
        _, owner, serial, address, nbytes, name_size = _HEADER.unpack_from(data)
        name, metadata = data[_HEADER.size :][:name_size], data[_HEADER.size + name_size :]
        return cls(owner, serial, address, nbytes, name.decode(errors="replace"), metadata)

    def overlaps(self, other: "_Key") -> bool:
        return self.address < other.address + other.nbytes and (
            other.address < self.address + self.nbytes
        )


@dataclass
class _Peer:
    owner: int
    keys: dict[int, _Key] = field(default_factory=dict)
    """By serial. None overlaps another."""
    loaded: set[int] = field(default_factory=set)
    """The serials of those that the agent has now."""


class Remote(NamedTuple):
    """A peer's side of a transfer, in the order in which `initialize_xfer` takes them."""

    descriptors: Any
    agent: str


class Domain(moorage.Domain):
    """Registers the memory of any number of pools with `agent`, which stays yours.

    Each descriptor carries its part of the agent's metadata. So agents need no other exchange, and
    memory that a pool adds later reaches the peer with its first loan. Make one for each agent. If
    several threads allocate, the agent must lock itself: see `sync_mode` in its configuration.
    """

    name = "nixl-python"

    def __init__(self, agent: Any) -> None:
        if not hasattr(agent, "get_partial_agent_metadata"):
            raise TypeError(f"a NIXL domain takes a nixl_agent, not {type(agent).__name__}")
        self.agent = agent
        self._owner, self._serials = secrets.randbits(64), itertools.count()
        self._peers: dict[str, _Peer] = {}
        self._loading = threading.Lock()

    def register(self, span: moorage.Span) -> tuple[Any, moorage.Span]:
        """Called by the pool."""
        memory, gpu = _place_of(span.kind, span.device)
        return self.agent.register_memory([(span.address, span.nbytes, gpu, "")], memory), span

    def deregister(self, registration: tuple[Any, moorage.Span]) -> None:
        """Called by the pool."""
        self.agent.deregister_memory(registration[0])

    def key(self, registration: tuple[Any, moorage.Span]) -> bytes:
        """Called by the pool."""
        handle, span = registration
        metadata = self.agent.get_partial_agent_metadata(handle, True)
        serial, name = next(self._serials), self.agent.name
        return _Key(self._owner, serial, span.address, span.nbytes, name, metadata).to_bytes()

    def local(self, loan: moorage.Loan) -> Any:
        """The transfer list of a loan of this process, with one entry for each buffer or tensor."""
        return self._transfer_list(loan.descriptor)

    def remote(self, descriptor: moorage.Descriptor | moorage.ListDescriptor) -> Remote:
        """The transfer list of a peer's loan. It gives the agent the keys that are new to it.

        NIXL can only drop all that it knows of a peer. That happens when a key comes over the range
        of an older one, as after the peer has slept or trimmed, so do not call this while transfers
        with such a peer are in flight. The older key is refused from then on.
        """
        transfer_list = self._transfer_list(descriptor)
        keys = [self._key_of(group) for group in _groups_of(descriptor)]
        agent, owner = keys[0].agent, keys[0].owner
        if any(key.owner != owner for key in keys):
            raise moorage.InvalidArgument("the list has memory of several agents")
        # An agent knows its own memory, and refuses its own metadata.
        if owner != self._owner:
            with self._loading:
                self._load(agent, owner, keys)
        return Remote(transfer_list, agent)

    def forget(self, agent: str) -> None:
        """Drops the keys of a peer. Use it in place of the agent's `remove_remote_agent`."""
        with self._loading:
            if agent in self._peers:
                self._unload(agent)
                del self._peers[agent]

    def _key_of(self, group: moorage.Descriptor) -> _Key:
        if self.name not in group.keys:
            raise moorage.InvalidArgument(
                f"the descriptor has no key of {self.name!r}, only of {list(group.keys)}: give the "
                "pool a moorage.nixl.Domain, and lend for 'read' or 'write'"
            )
        return _Key.from_bytes(group.keys[self.name])

    def _load(self, agent: str, owner: int, keys: list[_Key]) -> None:
        if agent in self._peers and self._peers[agent].owner != owner:
            self._unload(agent)
            del self._peers[agent]
        peer = self._peers.setdefault(agent, _Peer(owner))
        for key in (key for key in keys if key.serial not in peer.keys):
            overlapped = [known.serial for known in peer.keys.values() if known.overlaps(key)]
            # Over TCP, a stale key would read whatever has those addresses now.
            if any(serial > key.serial for serial in overlapped):
                raise moorage.InvalidArgument(f"the descriptor is stale: {agent} has a newer key")
            if peer.loaded.intersection(overlapped):
                self._unload(agent)
            for serial in overlapped:
                del peer.keys[serial]
            peer.keys[key.serial] = key
        for key in keys:
            if key.serial not in peer.loaded:
                self.agent.add_remote_agent(key.metadata)
                peer.loaded.add(key.serial)

    def _unload(self, agent: str) -> None:
        if self._peers[agent].loaded:
            self._peers[agent].loaded.clear()
            self.agent.remove_remote_agent(agent)

    def _transfer_list(self, descriptor: moorage.Descriptor | moorage.ListDescriptor) -> Any:
        places = [_place_of(group.kind, group.device) for group in _groups_of(descriptor)]
        if isinstance(descriptor, moorage.Descriptor):
            entries = [(descriptor.address, descriptor.nbytes, 0)]
        else:
            entries = descriptor.entries
        if not entries:
            raise moorage.InvalidArgument("NIXL takes no transfer list that is empty")
        if any(memory != places[0][0] for memory, _ in places):
            raise moorage.InvalidArgument("a transfer list cannot have both host and GPU memory")
        ranges = [(address, nbytes, places[group][1]) for address, nbytes, group in entries]
        return self.agent.get_xfer_descs(ranges, places[0][0])


def _groups_of(descriptor: moorage.Descriptor | moorage.ListDescriptor) -> list[moorage.Descriptor]:
    if not isinstance(descriptor, moorage.Descriptor | moorage.ListDescriptor):
        raise TypeError(f"this takes a loan's descriptor, not {type(descriptor).__name__}")
    return [descriptor] if isinstance(descriptor, moorage.Descriptor) else descriptor.groups


def _place_of(kind: str, device: str) -> tuple[str, int]:
    """NIXL's type of memory, and its id of the device."""
    vendor, _, number = device.partition(":")
    if kind in ("host", "pinned"):
        return "DRAM", 0
    if kind == "device" and vendor in ("cuda", "hip"):
        return "VRAM", int(number)
    raise moorage.Unsupported(f"NIXL takes no {kind} memory of {device}")
