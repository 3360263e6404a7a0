"""What the tests of several folders share."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import moorage

MIB = 1 << 20
TOP = Path(__file__).parents[2]


class Card(moorage.Domain):
    """A domain that notes what is registered."""

    name = "card"

    def __init__(self):
        self.spans, self.serial = {}, 0

    def register(self, span):
        self.serial += 1
        self.spans[self.serial] = span
        return self.serial

    def deregister(self, registration):
        del self.spans[registration]

    def key(self, registration):
        return b"%d" % registration

    def covers(self, descriptor):
        span = self.spans[int(descriptor.keys["card"])]
        return 0 <= descriptor.address - span.address <= span.nbytes - descriptor.nbytes


def examples_of(page):
    """The Python blocks of a page of the manual."""
    return re.findall(r"(?s)```python\n(.*?)```", (TOP / page).read_text())


def run_example(name, *arguments):
    """Gives the lines that it prints."""
    command = [sys.executable, TOP / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def run_python(code, *arguments, **environment):
    """Runs code in a new interpreter, which must end well. Gives its output."""
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def soon(action):
    """Has another thread act while the block runs. It can only if the block lets go of the GIL."""
    timer = threading.Timer(0.1, action)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def run_threads(*works):
    """Fails, rather than hang, if they deadlock."""
    threads = [threading.Thread(target=work, daemon=True) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
