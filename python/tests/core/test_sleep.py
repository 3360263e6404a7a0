import numpy
import pytest
from support import MIB, Card

import moorage


@pytest.mark.parametrize("device", ["host", "sim"])
def test_a_pool_sleeps_with_no_memory_and_wakes_with_its_contents_and_new_keys(device):
    card = Card()
    pool = moorage.Pool(device, domains=[card], suspendable=True)
    buffer, dropped = pool.alloc(4 * MIB), pool.alloc(MIB)
    buffer.fill(7)
    with buffer.lend() as loan:
        before = loan.descriptor

    assert pool.suspend() >= 5 * MIB
    assert pool.is_suspended and pool.stats().reserved == 0 and not card.spans
    assert "suspended" in repr(pool)
    for refused in (buffer.download, buffer.lend, lambda: pool.alloc(1), pool.suspend):
        with pytest.raises(moorage.Suspended):
            refused()
    dropped.free()

    pool.resume()
    assert buffer.download() == b"\7" * (4 * MIB)
    with buffer.lend() as loan:
        assert loan.descriptor.address == before.address and card.covers(loan.descriptor)
        assert pool.is_current(loan.descriptor) and not pool.is_current(before)


@pytest.mark.parametrize("view", [memoryview, numpy.asarray, numpy.from_dlpack])
def test_a_view_keeps_its_pool_awake_and_none_is_made_of_one_that_sleeps(view):
    pool = moorage.Pool("host", suspendable=True)
    buffer = pool.zeros(4096, "uint8")
    seen = view(buffer)
    with pytest.raises(moorage.Busy, match="views or open uses of its buffers: 1"):
        pool.suspend()
    assert seen[4095] == 0
    del seen
    pool.suspend(keep=False)
    with pytest.raises(moorage.Suspended):
        memoryview(buffer)
    with pytest.raises(moorage.Suspended):
        buffer.__dlpack__()


def test_loans_and_uses_keep_it_awake():
    pool = moorage.Pool("sim", suspendable=True)
    buffer = pool.alloc(4096)
    with buffer.lend("local"), pytest.raises(moorage.Busy, match="loans that have not ended: 1"):
        pool.suspend()
    with buffer.use_on(moorage.Stream("sim")), pytest.raises(moorage.Busy, match="open uses"):
        pool.suspend()
    assert pool.suspend() > 0


def test_the_contents_go_to_the_store_that_is_given():
    pool, store = moorage.Pool("host", suspendable=True), moorage.Pool("host", limit="1MiB")
    buffer = pool.zeros(4 * MIB, "uint8")
    with pytest.raises(moorage.OutOfMemory):
        pool.suspend(store=store)
    assert not pool.is_suspended and bytes(buffer) == bytes(4 * MIB)
    store.set_limit(None)
    pool.suspend(store=store)
    assert store.stats().live >= 4 * MIB
    pool.resume()
    assert store.stats().live == 0


def test_a_plain_pool_says_how_to_make_one_that_sleeps():
    with pytest.raises(moorage.Unsupported, match="suspendable=True"):
        moorage.Pool("host").suspend()
