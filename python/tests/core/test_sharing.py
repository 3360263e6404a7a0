import numpy
import pytest
from support import run_python

import moorage


@pytest.fixture
def pool():
    return moorage.Pool("host", shareable=True)


def test_another_process_reads_and_writes_a_loan_in_place(pool):
    buffer = pool.empty((4, 256), "float32")
    array = numpy.from_dlpack(buffer)
    array[:] = 2
    code = """
        import sys, moorage, numpy
        descriptor = moorage.Descriptor.from_bytes(bytes.fromhex(sys.argv[1]))
        array = numpy.from_dlpack(moorage.import_buffer(descriptor, "float32", (4, 256)))
        array[1] *= 3
    """
    with buffer.lend("read-write") as loan:
        run_python(code, loan.descriptor.to_bytes().hex())
    loan.wait(timeout=20)
    assert array.sum(axis=1).tolist() == [512, 1536, 512, 512]


def test_a_loan_lasts_while_it_is_mapped_and_a_read_only_one_stays_so(pool):
    buffer = pool.alloc(4096)
    buffer.fill(4)
    with buffer.lend("read") as loan:
        imported = moorage.import_buffer(loan.descriptor, "int32")
        with pytest.raises(moorage.InvalidArgument, match="has 8 bytes, and the loan 4096"):
            moorage.import_buffer(loan.descriptor, "int32", 2)
    assert imported.shape == (1024,) and memoryview(imported).readonly and not loan.done()
    with pytest.raises(moorage.Unsupported):
        imported.thaw()
    with pytest.raises(moorage.InvalidArgument):
        imported.upload(b"x")
    copy = pool.alloc(4096)
    copy.copy_from(imported)
    assert bytes(copy) == imported.download() == b"\4" * 4096
    imported.free()
    loan.wait(timeout=20)
    with pytest.raises(moorage.InvalidArgument):
        moorage.import_buffer(loan.descriptor)
