import contextlib
import itertools

import numpy
import pytest
from support import Card

import moorage

pool = moorage.Pool("host", limit="16MiB", domains=[Card()])

INVALID = [
    (lambda: moorage.Pool("tpu"), "none of host, sim"),
    (lambda: moorage.Pool("host", kind="fast"), "none of host, pinned"),
    (lambda: moorage.Pool("host", limit="lots"), "does not start with a digit"),
    (lambda: moorage.Pool("host", alignment=3), "power of two"),
    (lambda: moorage.Pool("host", patience=float("nan")), "no count of seconds"),
    (lambda: moorage.Pool("host", domains=["post"]), "none of sim"),
    (lambda: pool.alloc(-1), "-1 is negative"),
    (lambda: pool.alloc(1 << 64), "too large"),
    (lambda: pool.empty((2, -1), "int8"), "invalid shape"),
    (lambda: pool.empty((1 << 62, 0, 1 << 62), "int8"), "overflow"),
    (lambda: pool.empty(itertools.repeat(1), "int8"), "more than 64 dimensions"),
    (lambda: pool.empty(1, float), "none of uint8"),
    (lambda: pool.empty(1, numpy.dtype(">f4")), "none of uint8"),
    (lambda: pool.alloc(8).upload(bytes(9)), "out of bounds"),
    (lambda: pool.alloc(8).upload(numpy.zeros(8, "uint8")[::2]), "not contiguous"),
    (lambda: (it := pool.alloc(8)).upload(memoryview(it)[:4], offset=1), "the buffer itself"),
    (lambda: pool.alloc(8).download(offset=9), "out of bounds"),
    (lambda: pool.alloc(8).copy_from(pool.alloc(9)), "9 bytes and the target 8"),
    (lambda: (it := pool.alloc(8)).copy_from(it), "given twice"),
    (lambda: pool.alloc(8).lend("own"), "none of all, read-write"),
    (lambda: pool.alloc(8).lend(offset=4, nbytes=5), "out of bounds"),
    (lambda: moorage.Pool("sim").alloc(8).fill(0, moorage.Stream("host")), "cannot reach"),
    (lambda: moorage.Descriptor.from_bytes(b"nonsense"), "invalid descriptor"),
]


@pytest.mark.parametrize(("call", "cause"), INVALID)
def test_the_error_names_the_cause(call, cause):
    with pytest.raises(moorage.InvalidArgument, match=cause):
        call()


def test_a_bare_number_is_no_stream_and_a_missing_device_is_unavailable():
    with pytest.raises(TypeError, match="__cuda_stream__"):
        pool.alloc(8, stream=0x7F00_0000)
    with pytest.raises(moorage.Unavailable, match="cuda"):
        moorage.Pool("cuda:99")


def test_no_arguments_make_a_public_call_panic_or_crash():
    def subjects():
        local = moorage.Pool("host", limit="1MiB", suspendable=True, domains=[Card()], patience=0)
        with moorage.Batch([local.alloc(8)]).lend() as loan:
            pass
        freed = local.alloc(8)
        freed.free()
        batch, listed = moorage.Batch([local.alloc(8)]), loan.descriptor
        others = [moorage.Peer(), moorage.Ticket(), moorage.Budget(0), moorage.Stream("host")]
        return [
            local,
            local.alloc(8),
            local.alloc(0),
            freed,
            batch,
            loan,
            listed,
            listed[0],
            *others,
        ]

    odd = [None, -1, 0, 3, (1 << 63) - 1, (1 << 64) - 1, 1e300, "", "\udc80", "int8", b"\0", [1, 0]]
    calls = 0
    for place, subject in enumerate(subjects()):
        names = [name for name in dir(subject) if name[0] != "_" or "dlpack" in name]
        for name in (name for name in names if callable(getattr(subject, name))):
            values = odd + subjects()
            for arguments in itertools.chain([()], zip(values), itertools.product(values, odd)):
                # A panic is no Exception, and so fails the test.
                with contextlib.suppress(Exception):
                    method = getattr(values[len(odd) + place], name)
                    calls += 1
                    getattr(method(*arguments), "close", int)()
    assert calls > 10_000


def test_a_huge_sequence_is_refused_without_room_being_made_for_it():
    with pytest.raises(TypeError, match="a domain is a name"):
        moorage.Pool("host", domains=range(1 << 50))
    with moorage.Batch([moorage.Pool("host").alloc(64)]).lend("local") as loan:
        descriptor = loan.descriptor
    with pytest.raises(moorage.InvalidArgument):
        descriptor.select(range(1 << 50))
    with pytest.raises(TypeError):
        descriptor.select([0, "0"])
