"""Awaiting fences, and the wait before a loan is handed out."""

from collections.abc import Sequence
from typing import Any

from moorage._native import Fence, Loan, begin_loan


async def passing(fence: Fence) -> None:
    # It takes longer to import than all the rest of the package.
    import asyncio

    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    watch = fence._watch(lambda: loop.call_soon_threadsafe(woken.set))
    while not watch.poll():
        await woken.wait()
        woken.clear()
    # This raises if its peer was recalled.
    fence.done()


def lend(ranges: Sequence[Any], access: str, is_batch: bool, after: Sequence[Fence] = ()) -> Loan:
    loan, earlier = begin_loan(ranges, access, is_batch)
    try:
        for fence in (earlier, *after):
            fence.wait()
    except BaseException:
        # Nobody has been told of the loan, and the traceback would keep it.
        loan.ticket.complete()
        raise
    loan._hand_out()
    return loan


async def lend_async(
    ranges: Sequence[Any], access: str, is_batch: bool, after: Sequence[Fence] = ()
) -> Loan:
    loan, earlier = begin_loan(ranges, access, is_batch)
    try:
        for fence in (earlier, *after):
            await fence
    except BaseException:
        loan.ticket.complete()
        raise
    loan._hand_out()
    return loan
