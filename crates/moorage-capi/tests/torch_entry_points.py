"""Calls the entry points as PyTorch does, on the CUDA double. The argument is libmoorage.so."""

import ctypes
import os
import sys
import threading
import unittest
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

os.environ["MOORAGE_TORCH_DOMAINS"] = ""
moorage = ctypes.CDLL(sys.argv.pop(1))
cuda = ctypes.CDLL("libcuda.so.1")

alloc, free = moorage.moorage_torch_alloc, moorage.moorage_torch_free
alloc.argtypes, alloc.restype = [c_size_t, c_int, c_void_p], c_void_p
free.argtypes, free.restype = [c_void_p, c_size_t, c_int, c_void_p], None
moorage.moorage_torch_descriptor.argtypes = [c_void_p, c_size_t, c_uint32, c_void_p, c_void_p]
moorage.moorage_last_error.restype = c_char_p

SEGMENT = 2 << 20
WRITE = 2
Register = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_void_p, c_size_t, c_uint32, c_void_p, c_void_p, ctypes.POINTER(c_size_t)
)
Deregister = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
registered = []


@Register
def register(_context, address, _size, _access, _handle, key, key_size):
    registered.append(address)
    ctypes.memmove(key, b"key!", 4)
    key_size[0] = 4
    return 0


@Deregister
def deregister(_context, _handle):
    registered.pop()
    return 0


def ok(status):
    assert status == 0, (status, moorage.moorage_last_error())


def words(*fields):
    """A size-versioned struct whose fields are all words."""
    return (c_uint64 * (len(fields) + 1))(8 * (len(fields) + 1), *fields)


def address_of(pointer):
    return ctypes.cast(pointer, c_void_p).value


def stream_on_first_gpu():
    context, stream = c_void_p(), c_void_p()
    ok(cuda.cuInit(0))
    ok(cuda.cuDevicePrimaryCtxRetain(byref(context), 0))
    ok(cuda.cuCtxSetCurrent(context))
    ok(cuda.cuStreamCreate(byref(stream), 1))
    return stream


class EntryPoints(unittest.TestCase):
    def test_a_segment_is_not_reused_while_its_stream_is_busy(self):
        stream, go_on = stream_on_first_gpu(), threading.Event()
        kernel = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: go_on.wait(60))
        first = alloc(SEGMENT, 0, stream)
        ok(cuda.cuLaunchHostFunc(stream, kernel, None))
        free(first, SEGMENT, 0, stream)
        second = alloc(SEGMENT, 0, None)
        go_on.set()
        ok(cuda.cuStreamSynchronize(stream))
        self.assertNotIn(second, [None, first])
        self.assertEqual(alloc(SEGMENT, 0, None), first)

    def test_odd_requests_give_null_and_a_cause(self):
        self.assertIsNone(alloc(0, 0, None))
        free(None, 0, 0, None)
        self.assertIsNone(alloc(1 << 50, 0, None))
        self.assertIn(b"out of memory", moorage.moorage_last_error())
        self.assertIsNone(alloc(SEGMENT, 99, None))
        self.assertIn(b"99", moorage.moorage_last_error())
        free(0x1000, SEGMENT, 0, None)
        self.assertIn(b"no live object", moorage.moorage_last_error())

    def test_a_tensor_has_a_descriptor_and_its_ticket_keeps_the_registration(self):
        name = c_char_p(b"card")
        callbacks = words(address_of(name), 0, 0, 0, address_of(register), address_of(deregister))
        domain, domains, descriptor, ticket, key = (c_void_p() for _ in range(5))
        ok(moorage.moorage_domain_create(callbacks, byref(domain)))
        ok(moorage.moorage_domains_create(byref(domains)))
        ok(moorage.moorage_domains_require(domains, domain, WRITE))
        ok(moorage.moorage_torch_stats(1, words(0)))
        ok(moorage.moorage_torch_trim(1, None))
        ok(moorage.moorage_torch_configure(1, words(0, 0, 0, 0, domains.value)))

        segment = alloc(SEGMENT, 1, None)
        describe, info, size = moorage.moorage_torch_descriptor, words(0, 0), c_size_t()
        ok(describe(segment + 512, 1024, WRITE, byref(descriptor), byref(ticket)))
        ok(moorage.moorage_descriptor_describe(descriptor, info))
        ok(moorage.moorage_descriptor_key(descriptor, name, byref(key), byref(size)))
        self.assertEqual(info[1:], [segment + 512, 1024])
        self.assertEqual(ctypes.string_at(key, size.value), b"key!")
        self.assertNotEqual(describe(segment + 512, SEGMENT, WRITE, byref(descriptor), None), 0)
        self.assertNotEqual(describe(segment + SEGMENT, 1, WRITE, byref(descriptor), None), 0)

        free(segment, SEGMENT, 1, None)
        ok(moorage.moorage_torch_trim(1, None))
        self.assertEqual(registered, [segment])
        ok(moorage.moorage_ticket_complete(ticket))
        for _ in range(10_000):
            ok(moorage.moorage_torch_trim(1, None))
        self.assertEqual(registered, [])


if __name__ == "__main__":
    unittest.main()
