import asyncio
import pickle
import time

import numpy
import pytest
from support import MIB, Card, run_threads, soon

import moorage


@pytest.fixture
def card():
    return Card()


@pytest.fixture
def pool(card):
    return moorage.Pool("host", domains=[card])


def test_lent_memory_is_not_reused_before_the_block_ends(pool, card):
    buffer = pool.alloc(MIB)
    address = buffer.address
    with buffer.lend("read", offset=16, nbytes=32) as loan:
        del buffer
        descriptor = loan.descriptor
        assert (descriptor.address, descriptor.nbytes) == (address + 16, 32)
        assert descriptor.access == "read" and card.covers(descriptor)
        assert not loan.done() and pool.stats().pending == MIB
        assert pool.alloc(MIB).address != address
    assert loan.done()
    pool.trim()
    assert pool.stats().reserved == 0 and not card.spans


def test_an_exception_does_not_complete_the_ticket(pool):
    with pytest.raises(ZeroDivisionError), pool.alloc(MIB).lend() as loan:
        raise ZeroDivisionError
    with pytest.raises(TimeoutError):
        loan.wait(timeout=0.01)
    fence = loan.ticket.fence
    del loan
    with pytest.raises(moorage.Abandoned):
        fence.wait()
    pool.trim()
    assert pool.stats().quarantined == MIB


def test_what_conflicts_with_a_loan_waits_for_it_and_reading_does_not(pool):
    buffer = pool.zeros(64, "uint8")
    first, second = buffer.lend(), buffer.lend()
    assert bytes(buffer) == bytes(64) and not numpy.from_dlpack(buffer).flags.writeable
    first.ticket.complete()
    with soon(second.ticket.complete):
        writing = buffer.lend("write")
        assert second.done()
    with soon(writing.ticket.complete):
        assert numpy.from_dlpack(buffer).flags.writeable and writing.done()


def test_a_batch_has_one_ticket_and_names_each_key_once(pool, card):
    pool.warm_up("8MiB")
    batch = moorage.Batch(pool.alloc(4096) for _ in range(100))
    with batch.lend("read-write") as loan:
        sent = pickle.loads(pickle.dumps(loan.descriptor))
        assert sent == moorage.ListDescriptor.from_bytes(loan.descriptor.to_bytes())
        assert sent.entries == [(buffer.address, 4096, 0) for buffer in batch]
        assert len(sent.groups) == 1 and all(map(card.covers, sent))
        assert sent.select([99, 3])[-2] == pickle.loads(pickle.dumps(sent[99]))
        assert not batch[50].fence().done()
    assert batch[50].fence().done()


def test_a_batch_that_fails_lends_nothing(pool):
    exposed, plain = pool.alloc(64), moorage.Pool("host").alloc(64)
    with pytest.raises(moorage.InvalidArgument, match="no domain exposes"):
        moorage.Batch([exposed, plain]).lend("write")
    assert exposed.fence().done()


def test_a_loan_is_awaited_while_other_tasks_run(pool):
    async def main():
        buffer = pool.alloc(64)
        loan = await buffer.lend_async("write")
        following = asyncio.create_task(moorage.Batch([buffer]).lend_async())
        await asyncio.sleep(0.01)
        assert not following.done()
        with soon(loan.ticket.complete):
            await loan
        with await following as second:
            assert len(second.descriptor) == 1

    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_cancelled_task_lends_nothing_and_ends_no_loan(pool):
    async def main():
        buffer = pool.alloc(64)
        loan = buffer.lend("write")
        for waiting in (buffer.lend_async(), loan):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.01)
        assert not loan.done()
        loan.ticket.complete()
        assert buffer.fence().done()

    asyncio.run(main())


def test_a_peer_ends_the_tickets_that_were_dropped(pool):
    peer = moorage.Peer()
    answered = peer.owes(pool.alloc(MIB).lend().ticket)
    kept = pool.alloc(MIB).lend()
    peer.owes(kept.ticket)
    debts = peer.debts()
    assert (debts.tickets, debts.left_to_peer, debts.nbytes) == (2, 1, 2 * MIB)
    assert peer.complete(answered) and not peer.complete(answered)
    assert peer.recall() == 1
    for wait in (kept.wait, kept.done, lambda: asyncio.run(asyncio.wait_for(kept, 20))):
        with pytest.raises(moorage.Recalled):
            wait()
    pool.trim()
    assert pool.stats().reserved == 0


def test_a_ticket_of_your_own_holds_a_buffer(pool):
    buffer, ticket = pool.alloc(MIB), moorage.Ticket()
    buffer.hold_until(ticket.fence)
    buffer.free()
    assert pool.trim() < MIB
    ticket.complete()
    assert pool.trim() >= MIB


def test_threads_that_lend_the_same_buffers_in_either_order_take_turns(pool):
    buffers, writers, most = [pool.alloc(64) for _ in range(200)], set(), []

    def lend(order):
        for _ in range(50):
            with moorage.Batch(buffers[::order]).lend("write"):
                writers.add(order)
                time.sleep(0)
                most.append(len(writers))
                writers.remove(order)

    run_threads(lambda: lend(1), lambda: lend(-1))
    assert most == [1] * 100
    with pytest.raises(moorage.InvalidArgument, match="given twice"):
        moorage.Batch([buffers[0]] * 2).lend("write")


def test_a_call_that_waits_for_a_loan_lets_the_borrower_use_the_buffer(pool):
    buffer, seen = pool.zeros(4, "uint8"), []
    loan = buffer.lend()

    def borrow():
        time.sleep(0.1)
        with loan:
            seen.append(bytes(buffer))

    run_threads(borrow, lambda: buffer.fill(1, moorage.Stream("sim")))
    assert (seen, bytes(buffer)) == ([bytes(4)], b"\1" * 4)
