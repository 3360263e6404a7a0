import asyncio

import pytest
from support import MIB

import moorage


@pytest.fixture
def pool():
    return moorage.Pool("sim")


def test_work_on_two_streams_is_ordered(pool):
    first, second = moorage.Stream("sim"), moorage.Stream("sim")
    source, target = pool.alloc(MIB, stream=first), moorage.Pool("sim", kind="pinned").alloc(MIB)
    source.fill(5, first)
    target.copy_from(source, second)
    source.fill(6, first)
    assert (bytes(target), source.download()) == (b"\5" * MIB, b"\6" * MIB)


def test_a_dropped_buffer_is_reused_only_in_its_streams_order(pool):
    stream = moorage.Stream("sim")
    buffer = pool.alloc(MIB, stream=stream)
    buffer.fill(1, stream)
    address = buffer.address
    del buffer
    assert pool.stats().pending == MIB
    assert pool.alloc(MIB, stream=stream).address == address


def test_an_open_use_refuses_what_conflicts(pool):
    buffer, stream = pool.zeros(64, "uint8"), moorage.Stream("sim")
    with buffer.use_on(stream):
        for conflict in (buffer.download, buffer.free, buffer.freeze, lambda: buffer.lend("local")):
            with pytest.raises(moorage.Busy, match="a use that has not ended"):
                conflict()
    with buffer.read_on(stream), buffer.read_on(stream) as use:
        assert buffer.download() == bytes(64)
        with pytest.raises(moorage.Busy):
            buffer.fill(1)
        use.finish().wait()
        assert use.finish() is None
    buffer.use_on(stream)
    buffer.fill(1)
    assert buffer.download() == b"\1" * 64


def test_a_view_inside_a_use_that_reads_is_read_only():
    buffer = moorage.Pool("host").zeros(4, "uint8")
    with buffer.read_on(moorage.Stream("sim")):
        assert memoryview(buffer).readonly and bytes(buffer) == bytes(4)


def test_a_batch_is_used_and_copied_together(pool):
    stream, host = moorage.Stream("sim"), moorage.Pool("sim", kind="pinned")
    blocks = moorage.Batch(pool.alloc(4096) for _ in range(8))
    for byte, block in enumerate(blocks):
        block.fill(byte, stream)
    blocks[0].freeze()
    with blocks.use_on(stream):
        assert blocks[0].download(nbytes=1) == b"\0"
        with pytest.raises(moorage.Busy):
            blocks[1].download()
    copies = moorage.Batch(host.alloc(4096) for _ in blocks)
    copies.copy_from(blocks, stream)
    assert [bytes(copy) for copy in copies] == [bytes([byte]) * 4096 for byte in range(8)]


def test_a_streams_fence_can_be_awaited(pool):
    buffer, stream = pool.alloc(MIB), moorage.Stream("sim")

    async def main():
        buffer.fill(3, stream)
        fence = stream.fence()
        waiting = asyncio.ensure_future(fence)
        await asyncio.to_thread(stream.synchronize)
        await asyncio.wait_for(waiting, 20)
        return fence.done()

    assert asyncio.run(main())
