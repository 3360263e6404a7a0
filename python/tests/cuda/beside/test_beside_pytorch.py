"""PyTorch keeps its own allocators here. It runs on a GPU, and under scripts/with-runtime-double."""

import asyncio

import pytest
import torch
from stalls import stalled
from support import MIB, Card, press_ctrl_c, run_threads, soon

import moorage

DATA = torch.arange(MIB, dtype=torch.int32)


@pytest.fixture
def pool():
    pool = moorage.Pool("cuda:0")
    pool.warm_up("64MiB")
    return pool


def test_tensors_of_a_use_block_sleep_and_their_segments_come_back():
    pool = moorage.Pool("cuda:0", suspendable=True)
    with moorage.torch.use(pool):
        weights = DATA.cuda()
    outside, live = weights.clone(), pool.stats().live
    assert weights.nbytes <= live <= 20 * MIB
    pool.suspend()
    assert pool.stats().reserved == 0 and torch.equal(outside.cpu(), DATA)
    pool.resume()
    assert torch.equal(weights.cpu(), DATA)
    del weights
    moorage.torch.empty_cache()
    assert pool.stats().live == 0


def test_use_blocks_nest_and_run_out_with_pytorchs_error():
    outer, inner = moorage.Pool("cuda:0"), moorage.Pool("cuda:0", limit="32MiB")
    with moorage.torch.use(outer), moorage.torch.use(inner):
        tensor = DATA.cuda()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(64 * MIB, device="cuda")
    assert outer.stats().live == 0 and inner.stats().live >= tensor.nbytes


def test_a_lent_tensor_is_not_reused_before_its_ticket_completes():
    card = Card()
    with moorage.torch.use(moorage.Pool("cuda:0", domains=[card])):
        first, tensor = DATA.cuda(), DATA.cuda()
        address = tensor.data_ptr()
        with moorage.torch.lend(tensor) as loan:
            with pytest.raises(RuntimeError, match="not resizable"):
                tensor.untyped_storage().resize_(0)
            del tensor
            assert loan.descriptor.address == address != first.data_ptr()
            assert card.covers(loan.descriptor) and DATA.cuda().data_ptr() != address
        assert DATA.cuda().data_ptr() == address


def test_a_pinned_pool_takes_pinned_tensors_and_holds_them_during_copies():
    pinned, side, target = moorage.Pool("cuda:0", kind="pinned"), torch.cuda.Stream(), DATA.cuda()
    with moorage.torch.use(pinned):
        source = torch.zeros_like(DATA, pin_memory=True)
    theirs = DATA.pin_memory()
    assert source.is_pinned() and pinned.stats().live == DATA.nbytes
    with stalled(side), torch.cuda.stream(side):
        target.copy_(theirs, non_blocking=True)
        target.copy_(source, non_blocking=True)
        del source
        assert pinned.stats().pending == DATA.nbytes
    assert not target.cpu().any()


def test_it_is_too_late_to_replace_the_cuda_allocator():
    torch.cuda.init()
    with pytest.raises(moorage.Busy, match="before the first use of a GPU"):
        moorage.torch.install()


@pytest.mark.parametrize("external", [False, True])
def test_dlpack_orders_the_consumers_stream_and_does_not_block(pool, external):
    ours, consumer = moorage.Stream("cuda:0"), torch.cuda.Stream()
    producer = torch.cuda.ExternalStream(ours.raw) if external else torch.cuda.Stream()
    buffer, seen = pool.zeros(MIB, "uint8"), torch.zeros(MIB, dtype=torch.uint8).pin_memory()
    pool.alloc(64).fill(1)
    with stalled(producer), torch.cuda.stream(consumer):
        buffer.fill(9, producer)
        tensor = torch.from_dlpack(buffer)
        seen.copy_(tensor, non_blocking=True)
        assert tensor.data_ptr() == buffer.address and not consumer.query()
    consumer.synchronize()
    assert seen.unique().tolist() == [9]


def test_a_view_that_is_dropped_during_a_stalled_copy_on_any_stream_is_not_reused(pool):
    side, seen = torch.cuda.Stream(), torch.zeros_like(DATA).pin_memory()
    tensor = torch.from_dlpack(pool.empty(MIB, "int32")).copy_(DATA)
    address = tensor.data_ptr()
    with stalled(side):
        with torch.cuda.stream(side):
            seen.copy_(tensor, non_blocking=True)
        del tensor
        assert (pool.stats().live, pool.stats().pending) == (0, DATA.nbytes)
        assert address not in [buffer.address for buffer in map(pool.alloc, [DATA.nbytes] * 4)]
    assert torch.equal(seen, DATA)


def test_calls_on_a_buffer_follow_the_work_on_its_views(pool):
    side, source, buffer = torch.cuda.Stream(), DATA.pin_memory(), pool.zeros(MIB, "int32")
    tensor = torch.as_tensor(buffer, device="cuda")
    assert (tensor.data_ptr(), tensor.dtype) == (buffer.address, torch.int32)
    with stalled(side), torch.cuda.stream(side):
        tensor.copy_(source, non_blocking=True)
        fence = buffer.fence()
        assert not fence.done()
    asyncio.run(asyncio.wait_for(fence, 20))
    assert buffer.download() == DATA.numpy().tobytes()


def test_a_view_that_is_dropped_in_a_capture_does_not_spoil_it(pool):
    view, source, graph = torch.from_dlpack(pool.alloc(MIB)), DATA.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        del view
        run_threads(pool.stats)
        assert pool.stats().live == MIB
        output = source.clone()
    graph.replay()
    assert torch.equal(output.cpu(), DATA) and pool.stats().live == 0


def test_a_graph_holds_the_buffers_that_its_stream_used(pool):
    graph, source, target = torch.cuda.CUDAGraph(), pool.alloc(MIB), pool.zeros(MIB, "uint8")
    source.fill(3)
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream()
        with source.read_on(stream) as use:
            assert use.finish() is None
        target.copy_from(source, stream)
    del source
    pool.trim()
    pool.alloc(MIB).fill(4)
    graph.replay()
    torch.cuda.synchronize()
    assert target.download() == b"\3" * MIB


def test_ctrl_c_ends_the_waits_for_a_stalled_stream():
    pool, side = moorage.Pool("cuda:0", limit="4MiB", suspendable=True), torch.cuda.Stream()
    buffer = pool.zeros(4 * MIB, "uint8")
    with stalled(side):
        buffer.fill(1, side)
        for wait in (buffer.download, moorage.Stream.wrap(side).synchronize, pool.suspend):
            with soon(press_ctrl_c), pytest.raises(KeyboardInterrupt):
                wait()
    assert buffer.download() == b"\1" * (4 * MIB) and pool.suspend() == 4 * MIB


def test_a_handle_that_can_be_no_stream_is_refused(pool):
    for handle in (-2, 3, 4095):
        with pytest.raises(moorage.InvalidArgument, match="no stream's handle"):
            pool.alloc(64).__dlpack__(stream=handle)
    with pytest.raises(TypeError, match="cpu"):
        pool.alloc(64, stream=torch.Stream("cpu"))


@pytest.mark.parametrize("options", [{"kind": "pinned"}, {"kind": "host", "domains": ["cuda"]}])
@pytest.mark.parametrize("is_view", [False, True])
def test_host_memory_that_is_dropped_during_a_stalled_copy_is_not_reused(options, is_view):
    pool, side, target = moorage.Pool("cuda:0", **options), torch.cuda.Stream(), DATA.cuda()
    with moorage.torch.use(pool):
        source = torch.from_dlpack(pool.empty(MIB, "int32")) if is_view else torch.empty_like(DATA)
    with stalled(side), torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
        del source
        assert pool.stats().pending == DATA.nbytes


def test_asking_for_the_array_interface_only_delays_a_free(pool):
    with pool.alloc(MIB) as buffer:
        assert hasattr(buffer, "__cuda_array_interface__")
    assert pool.stats().live == MIB
    del buffer
    assert pool.stats().live == 0


def test_a_use_block_inside_a_capture_is_refused(pool):
    source = DATA.cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        source.clone()
        with pytest.raises(moorage.Unsupported, match="install"), moorage.torch.use(pool):
            pass
