import asyncio
import copy
import pickle

import pytest
import torch
from support import MIB, Card, run_example, run_python, run_threads

import moorage


def test_only_this_threads_tensors_inside_the_innermost_block_go_to_a_pool():
    outer, inner, kept = moorage.Pool("host"), moorage.Pool("host"), []

    def make(mebibytes):
        kept.append(torch.empty(mebibytes * MIB, dtype=torch.uint8))

    with moorage.torch.use(outer):
        make(1)
        with pytest.raises(ZeroDivisionError), moorage.torch.use(inner):
            make(2)
            raise ZeroDivisionError
        make(4)
        run_threads(lambda: make(8))
    make(16)
    assert (outer.stats().live, inner.stats().live) == (5 * MIB, 2 * MIB)
    kept.clear()
    assert outer.stats().live == inner.stats().live == 0


def test_copies_and_unpickled_tensors_go_to_the_pool_too():
    pool, original = moorage.Pool("host"), torch.arange(MIB)
    with moorage.torch.use(pool):
        copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
        others = [torch.UntypedStorage(*arguments, device="meta") for arguments in ((), (8,))]
    assert pool.stats().live == 2 * original.nbytes and others[1].device.type == "meta"
    assert all(torch.equal(it, original) for it in copies)
    assert torch.UntypedStorage([1, 2], device="cpu").tolist() == [1, 2]
    assert torch.UntypedStorage().resize_(4).nbytes() == 4


def test_blocks_may_end_out_of_order_and_tensors_outlive_their_pool():
    first, second = moorage.torch.use(moorage.Pool("host")), moorage.torch.use(moorage.Pool("host"))
    first.__enter__()
    pool = second.__enter__()
    first.__exit__(None, None, None)
    tensor = torch.ones(MIB)
    second.__exit__(None, None, None)
    assert pool.stats().live == tensor.nbytes
    del pool, first, second
    assert tensor.sum() == MIB


def test_tensors_sleep_and_wake_and_a_view_of_a_buffer_does_not_let_them():
    pool = moorage.Pool("host", suspendable=True)
    with moorage.torch.use(pool):
        weights, dropped = torch.arange(MIB), torch.empty(MIB)
    view = torch.from_dlpack(pool.alloc(64))
    with pytest.raises(moorage.Busy):
        pool.suspend()
    del view
    pool.suspend()
    assert pool.stats().reserved == 0
    del dropped
    with pytest.raises(moorage.Suspended), moorage.torch.use(pool):
        pass
    pool.resume()
    assert torch.equal(weights, torch.arange(MIB)) and pool.stats().live == weights.nbytes


def test_a_lent_tensor_is_not_reused_before_its_ticket_completes():
    card = Card()
    pool = moorage.Pool("host", domains=[card])
    with moorage.torch.use(pool):
        tensor = torch.empty(4, MIB, dtype=torch.uint8)
        address = tensor.data_ptr()
        single = moorage.torch.lend(tensor[1])
        batch = asyncio.run(moorage.torch.lend_async([tensor[3], tensor[0, 8:]], "write"))
        del tensor
        assert (single.descriptor.address, single.descriptor.nbytes) == (address + MIB, MIB)
        assert batch.descriptor.entries == [(address + 3 * MIB, MIB, 0), (address + 8, MIB - 8, 0)]
        assert card.covers(single.descriptor)
        for loan in (single, batch):
            assert pool.stats().pending == 4 * MIB
            assert torch.empty(4, MIB, dtype=torch.uint8).data_ptr() != address
            loan.ticket.complete()
    pool.trim()
    assert pool.stats().reserved == 0


def test_a_tensor_is_shared_with_another_process():
    with moorage.torch.use(moorage.Pool("host", shareable=True)):
        tensor = torch.ones(1024)
    code = """
        import sys, moorage
        descriptor = moorage.Descriptor.from_bytes(bytes.fromhex(sys.argv[1]))
        memoryview(moorage.import_buffer(descriptor, "float32"))[0] += 4
    """
    with moorage.torch.lend(tensor[512:], "read-write") as loan:
        run_python(code, loan.descriptor.to_bytes().hex())
    assert tensor[511:514].tolist() == [1, 5, 1]


def test_what_cannot_be_used_or_lent_says_why():
    with moorage.torch.use(moorage.Pool("host")):
        placed = torch.empty(4, 4)
    for tensor, cause in [
        (torch.empty(4), "Moorage did not place it"),
        (torch.empty(4, device="meta"), "Moorage did not place it"),
        (placed.t(), "contiguous"),
        (placed[:0], "not empty"),
        (placed, "no domain exposes"),
    ]:
        with pytest.raises(moorage.InvalidArgument, match=cause):
            moorage.torch.lend(tensor)
    with pytest.raises(moorage.Unsupported, match="sim"), moorage.torch.use(moorage.Pool("sim")):
        pass
    with pytest.raises(moorage.InvalidArgument, match="has not replaced the cpu allocator"):
        moorage.torch.default_pool("cpu")


def test_threads_that_hold_the_gil_as_they_allocate_do_not_deadlock_with_a_domain():
    pool = moorage.Pool("host", domains=[Card()])

    def churn():
        with moorage.torch.use(pool):
            for size in range(1, 200):
                torch.UntypedStorage(size << 14)
                pool.trim()

    run_threads(*[churn] * 4)
    assert pool.stats().allocations == 4 * 199


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint16",
        "int64",
        "float16",
        "complex64",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ],
)
def test_dlpack_gives_a_tensor_of_each_type(name):
    pool, dtype = moorage.Pool("host"), getattr(torch, name)
    buffer = pool.empty(torch.Size([2, 128]), dtype)
    for tensor in (torch.from_dlpack(buffer), torch.from_dlpack(buffer.__dlpack__())):
        assert (tensor.dtype, tensor.shape, tensor.data_ptr()) == (dtype, (2, 128), buffer.address)
    del buffer
    assert pool.stats().live == tensor.nbytes
    del tensor
    assert pool.stats().live == 0


def test_the_sleeping_model_gives_back_its_cache_and_wakes_to_the_same_output():
    *sizes, verdict = run_example("torch_sleep.py")
    awake, asleep, woken = (int(line.split()[1]) for line in sizes)
    assert min(awake, woken) - asleep > 100 and verdict == "same output: True"


def test_a_forked_child_cannot_use_its_parents_shareable_pool():
    code = """
        import os, torch, moorage
        pool = moorage.Pool("host", shareable=True)
        def make():
            with moorage.torch.use(pool): torch.ones(8)
        make()
        if os.fork() == 0:
            try: make()
            except moorage.Forked: os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
    """
    run_python(code)
