"""Real NIXL. `.ci/run python` runs it in a network namespace that has only loopback."""

import itertools
import re
import time
from pathlib import Path

import pytest
from nixl_cu12._api import nixl_agent, nixl_agent_config
from support import MIB, run_example, run_python

import moorage

numbers = itertools.count()


def new_domain(name=None):
    agent = nixl_agent(name or f"agent {next(numbers)}", nixl_agent_config(backends=["UCX"]))
    return moorage.nixl.Domain(agent)


@pytest.fixture
def owner():
    return new_domain()


@pytest.fixture
def peer():
    return new_domain()


def transfer(nixl, operation, buffers, descriptor):
    with moorage.Batch(buffers).lend("local") as ours:
        handle = nixl.agent.initialize_xfer(operation, nixl.local(ours), *nixl.remote(descriptor))
        state, deadline = nixl.agent.transfer(handle), time.monotonic() + 60
        while state == "PROC" and time.monotonic() < deadline:
            time.sleep(0.001)
            state = nixl.agent.check_xfer_state(handle)
        assert state == "DONE"
        handle.release()


def read(nixl, buffer):
    target = moorage.Pool("host", domains=[nixl]).alloc(buffer.nbytes)
    with buffer.lend() as loan:
        transfer(nixl, "READ", [target], loan.descriptor)
    return bytes(target)


def filled(pool, nbytes, byte):
    buffer = pool.alloc(nbytes)
    buffer.fill(byte)
    return buffer


def test_a_second_process_reads_a_kv_cache_before_and_after_it_has_slept():
    lines = [line for line in run_example("nixl_kv_cache.py") if "NIXL" not in line]
    got = "the reader got 16 blocks"
    assert lines == [got, "asleep, with 0 bytes reserved", got]


def test_the_manuals_example_runs_to_its_end():
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    (code,) = re.findall(r"(?s)```python nixl\n(.*?)```", page)
    assert "the end" in run_python(f"{code}print('the end')")


def test_memory_that_is_added_later_reaches_the_peer(owner, peer):
    pool, kept = moorage.Pool("host", domains=[owner]), []
    for byte in range(1, 4):
        kept.append(filled(pool, byte * 4 * MIB, byte))
        assert read(peer, kept[-1]) == bytes(kept[-1])
    assert pool.stats().registrations == 3 and read(peer, kept[0]) == bytes(kept[0])


def test_a_batch_over_several_registrations_is_one_transfer(owner, peer):
    pools = [moorage.Pool("host", domains=[owner]) for _ in range(2)]
    targets = moorage.Batch(pools[place % 2].alloc(4096) for place in range(200))
    theirs = moorage.Pool("host", domains=[peer])
    sources = [filled(theirs, 4096, byte) for byte in range(200)]
    with targets.lend("write") as loan:
        assert len(loan.descriptor.groups) == 2
        transfer(peer, "WRITE", sources, loan.descriptor)
    assert list(map(bytes, targets)) == list(map(bytes, sources))


def test_keys_from_before_a_sleep_are_replaced_and_then_refused(owner, peer):
    pool, other = (moorage.Pool("host", domains=[owner], suspendable=True) for _ in range(2))
    buffer, bystander = filled(pool, MIB, 1), filled(other, MIB, 2)
    with buffer.lend() as stale:
        pass
    assert read(peer, buffer) + read(peer, bystander) == b"\1" * MIB + b"\2" * MIB
    pool.suspend()
    pool.resume()
    assert read(peer, buffer) + read(peer, bystander) == b"\1" * MIB + b"\2" * MIB
    with pytest.raises(moorage.InvalidArgument, match="stale"):
        peer.remote(stale.descriptor)
    peer.forget(owner.agent.name)
    assert read(peer, buffer) == b"\1" * MIB


def test_a_peer_that_comes_back_under_its_name_is_read_anew(peer):
    owners = [new_domain("restarted") for _ in range(2)]
    for byte, owner in enumerate(owners):
        buffer = filled(moorage.Pool("host", domains=[owner]), 4096, byte)
        assert read(peer, buffer) == bytes([byte]) * 4096


def test_an_agent_reads_its_own_memory(owner):
    assert read(owner, filled(moorage.Pool("host", domains=[owner]), 64, 5)) == b"\5" * 64


def test_what_is_no_transfer_list_says_why(owner):
    with moorage.Pool("host", domains=[owner]).alloc(64).lend("local") as loan:
        with pytest.raises(moorage.InvalidArgument, match="has no key"):
            owner.remote(loan.descriptor)
        with pytest.raises(TypeError, match="bytes"):
            owner.remote(loan.descriptor.to_bytes())
    with moorage.Batch([]).lend() as loan, pytest.raises(moorage.InvalidArgument, match="empty"):
        owner.local(loan)
    with pytest.raises(moorage.DriverError, match="NIXL takes no device memory of sim"):
        moorage.Pool("sim", domains=[owner]).alloc(64)
