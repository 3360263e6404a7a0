"""The buffers of one request."""

from collections.abc import Iterable, Iterator

from moorage import _waiting
from moorage._native import Buffer, Loan, Use, begin_use, copy_batch


class Batch:
    """Buffers of any pools and sizes, in order, which are used, copied or lent together.

    That costs the driver or the transport as much as one buffer would.
    """

    __slots__ = ("_buffers",)

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self._buffers = list(buffers)
        for place, buffer in enumerate(self._buffers):
            if not isinstance(buffer, Buffer):
                raise TypeError(f"item {place} of the batch is a {type(buffer).__name__}")

    def __len__(self) -> int:
        return len(self._buffers)

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._buffers)

    def __getitem__(self, index: int) -> Buffer:
        return self._buffers[index]

    def use_on(self, stream: object) -> Use:
        """As `Buffer.use_on`, except that the stream only reads those that are frozen."""
        return begin_use(self._buffers, stream, True)

    def read_on(self, stream: object) -> Use:
        """As `Buffer.read_on`."""
        return begin_use(self._buffers, stream, False)

    def copy_from(self, sources: Iterable[Buffer], stream: object = None) -> None:
        """Copies each of `sources` to the buffer at its place, as `Buffer.copy_from` does."""
        copy_batch(self._buffers, list(sources), stream)

    def lend(self, access: str = "read") -> Loan:
        """As `Buffer.lend`, with one ticket and a `ListDescriptor` for all."""
        return _waiting.lend(self._ranges(), access, True)

    async def lend_async(self, access: str = "read") -> Loan:
        """As `lend`, for `await`. Cancelling it lends nothing."""
        return await _waiting.lend_async(self._ranges(), access, True)

    def _ranges(self) -> list[tuple[Buffer, int, int]]:
        return [(buffer, 0, buffer.nbytes) for buffer in self._buffers]
