"""Python ends a daemon thread by unwinding it, which must not reach the extension's frames."""

import pytest
from support import run_python

PROGRAM = """
import sys, threading, time, moorage

def pause(value):
    has_begun.set()
    time.sleep(0.001)
    return value

def pause_for_ever(*_):
    while True: pause(None)

class Argument:
    def __index__(self): return pause(1)
    def __float__(self): return pause(1.0)
    def __fspath__(self): return pause("/dev/null")

class Card(moorage.Domain):
    def register(self, span): pass
    def deregister(self, registration): pass

def card(**members): return type("Card", (Card,), members)()

class SlowExit:
    def __del__(self, sleep=time.sleep): sleep(0.1)

def repeat():
    while True: CALL

pool, has_begun, sys.slow_exit = moorage.Pool("host"), threading.Event(), SlowExit()
threading.Thread(target=repeat, daemon=True).start()
has_begun.wait()
"""


@pytest.mark.parametrize(
    "call",
    [
        "pool.alloc(Argument())",
        "pool.alloc(1).fill(Argument())",
        "pool.empty(map(pause, [1, 2]), 'uint8')",
        "moorage.Pool('host', patience=Argument())",
        "moorage.Pool('host', trace=Argument())",
        "moorage.Pool('host', domains=[card(name=property(lambda _: pause('card')))])",
        "moorage.Pool('host', domains=[card(__del__=lambda _: pause(None))]).alloc(1)",
        "moorage.Pool('host', domains=[card(register=pause_for_ever)]).alloc(1)",
        "moorage.Pool('host', domains=[card(deregister=pause_for_ever)]).warm_up(1)",
    ],
)
def test_the_interpreter_ends_well_while_a_daemon_thread_is_in_the_programs_code(call):
    run_python(PROGRAM.replace("CALL", call))
