"""Each call here would block for good. Another thread presses Ctrl-C, which needs the GIL."""

import os
import signal
import subprocess
import sys

import pytest
from support import MIB, press_ctrl_c, soon

import moorage

FOREVER = float("inf")

BLOCKED = {
    "loan": lambda pool, buffer, loan: loan.wait(),
    "timed": lambda pool, buffer, loan: loan.wait(timeout=1e6),
    "wait": lambda pool, buffer, loan: buffer.wait(),
    "lend": lambda pool, buffer, loan: buffer.lend("local"),
    "memoryview": lambda pool, buffer, loan: memoryview(buffer),
    "dlpack": lambda pool, buffer, loan: buffer.__dlpack__(),
    "download": lambda pool, buffer, loan: buffer.download(),
    "upload": lambda pool, buffer, loan: buffer.upload(b"x"),
    "fill": lambda pool, buffer, loan: buffer.fill(0, moorage.Stream("sim")),
    "use": lambda pool, buffer, loan: buffer.use_on(moorage.Stream("sim")),
    "stream": lambda pool, buffer, loan: moorage.Stream("sim").wait(loan),
    "alloc": lambda pool, buffer, loan: (buffer.free(), pool.alloc(MIB)),
}


@pytest.mark.parametrize("call", BLOCKED)
def test_ctrl_c_ends_a_wait_and_loses_nothing(call):
    pool = moorage.Pool("sim", kind="pinned", limit=MIB, patience=FOREVER, ticket_patience=FOREVER)
    buffer = pool.alloc(MIB)
    with buffer.lend("local") as loan, soon(press_ctrl_c), pytest.raises(KeyboardInterrupt):
        BLOCKED[call](pool, buffer, loan)
    buffer.free()
    assert pool.alloc(MIB).nbytes == MIB


def test_a_handler_that_does_not_raise_may_end_the_wait_itself():
    loan = moorage.Pool("host").alloc(64).lend("local")
    previous = signal.signal(signal.SIGINT, lambda *_: loan.ticket.complete())
    try:
        with soon(press_ctrl_c):
            loan.wait()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert loan.done()


def test_ctrl_c_ends_the_wait_for_a_stopped_owner():
    code = """if True:
        import os, signal, moorage
        pool = moorage.Pool("host", shareable=True)
        loan = pool.alloc(64).lend()
        print(loan.descriptor.to_bytes().hex(), flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as owner:
        try:
            descriptor = moorage.Descriptor.from_bytes(bytes.fromhex(owner.stdout.readline()))
            os.waitpid(owner.pid, os.WUNTRACED)
            with soon(press_ctrl_c), pytest.raises(KeyboardInterrupt):
                moorage.import_buffer(descriptor, timeout=FOREVER)
        finally:
            owner.kill()


def test_a_loan_that_ctrl_c_drops_before_it_is_handed_out_holds_nothing(monkeypatch):
    def interrupted(*arguments):
        moorage._native.begin_loan(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(moorage._waiting, "begin_loan", interrupted)
    buffer = moorage.Pool("host").alloc(64)
    with pytest.raises(KeyboardInterrupt):
        buffer.lend("local")
    assert buffer.fence().done()
