import pytest
from support import run_python

PRELUDE = """
import os, signal, sys, threading, moorage
def fresh(): return moorage.Pool("host").alloc(4096)
def in_child(call):
    if os.fork() == 0:
        signal.alarm(20)
        try: print(call() and "done", flush=True)
        except moorage.Forked: print("refused", flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "call",
    [
        "buffer.fill(1)",
        "buffer.copy_from(fresh())",
        "fresh().copy_from(buffer)",
        "moorage.Batch([fresh()]).copy_from([buffer])",
        "memoryview(buffer)",
        "pool.zeros(4096, 'uint8')",
        "pool.alloc(4096).fill(1)",
        "pool.c_handle",
        "moorage.Pool('host', suspendable=True).suspend(store=pool)",
    ],
)
def test_a_child_is_refused_the_shared_memory_that_it_lacks(call):
    code = f"""
pool = moorage.Pool("host", shareable=True)
buffer = pool.alloc(4096)
pool.alloc(4096)
in_child(lambda: {call})
"""
    assert run_python(PRELUDE + code) == "refused\n"


def test_a_child_reads_its_copy_of_private_memory():
    code = """
buffer = fresh()
buffer.fill(7)
in_child(lambda: buffer.download() == bytes(buffer) == bytes([7]) * 4096)
"""
    assert run_python(PRELUDE + code) == "done\n"


def test_a_child_does_not_wait_for_a_thread_that_it_lacks():
    code = """
buffer, has_begun = moorage.Pool("host").alloc("64MiB"), threading.Event()
def fill():
    while True: buffer.fill(1); has_begun.set()
threading.Thread(target=fill, daemon=True).start()
has_begun.wait()
for _ in range(5): in_child(lambda: buffer.download(nbytes=1))
"""
    assert set(run_python(PRELUDE + code).split()) <= {"refused", "done"}


def test_a_child_drops_an_open_use_quietly():
    code = """
sys.unraisablehook = print
uses = [moorage.Pool("sim", suspendable=True).alloc(64).use_on(moorage.Stream("sim"))]
in_child(lambda: uses.clear() or True)
"""
    assert run_python(PRELUDE + code) == "done\n"
