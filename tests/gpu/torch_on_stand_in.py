"""Importing this puts torch's CUDA calls on the stand-in driver, whose memory the host may read.

A "CUDA tensor" is then a CPU tensor over device memory. Copies are put on the current stream, and
any other operation first waits for the streams, so it sees what it would see in stream order.
"""

import contextlib
import ctypes
import math
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch.overrides import TorchFunctionMode

driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(byref(context), 0)
driver.cuCtxPushCurrent_v2(context)

capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
capsule_pointer.restype, capsule_pointer.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
real_from_dlpack, streams, recorded, allocated = torch.from_dlpack, [], [], set()


class Stream:
    def __init__(self):
        handle = c_void_p()
        if streams:
            driver.cuStreamCreate(byref(handle), 1)
        self.cuda_stream = handle.value or 0
        streams.append(self)

    def wait_stream(self, other):
        if other is not self:
            driver.cuStreamSynchronize(c_void_p(other.cuda_stream))


class Event:
    def __init__(self, enable_timing):
        self.at = None

    def record(self):
        synchronize()
        self.at = time.perf_counter()

    def elapsed_time(self, end):
        return (end.at - self.at) * 1000


current = [Stream()]


@contextlib.contextmanager
def use_stream(stream):
    current.append(stream)
    yield
    current.pop()


@contextlib.contextmanager
def capture(graph):
    stream = Stream()
    driver.stand_in_capture(c_void_p(stream.cuda_stream), 1)
    with use_stream(stream):
        yield
    driver.stand_in_capture(c_void_p(stream.cuda_stream), 0)


def synchronize():
    for stream in streams:
        driver.cuStreamSynchronize(c_void_p(stream.cuda_stream))


def allocate(shape, dtype):
    """Exactly as large as the tensor, so that the stand-in sees any overrun."""
    shape = (shape,) if isinstance(shape, int) else shape
    size, start = math.prod(shape) * dtype.itemsize, c_uint64()
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    driver.cuMemAlloc_v2(byref(start), c_size_t(size))
    allocated.add(start.value)
    return torch.frombuffer((ctypes.c_ubyte * size).from_address(start.value), dtype=dtype).view(
        shape
    )


def copy(function, source):
    target = allocate(source.shape, source.dtype)
    addresses = c_uint64(target.data_ptr()), c_uint64(source.data_ptr())
    function(*addresses, c_size_t(source.nbytes), c_void_p(current[-1].cuda_stream))
    return target


def from_dlpack(capsule):
    device = (ctypes.c_int32 * 2).from_address(capsule_pointer(capsule, b"dltensor") + 8)
    assert list(device) == [2, 0]
    device[0] = 1
    return real_from_dlpack(capsule)


class OnStandIn(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if str(options.get("device")).startswith("cuda"):
            if function is torch.empty:
                return allocate(*arguments, options["dtype"])
            options["device"] = "cpu"
        if function is torch.empty_like and arguments[0].data_ptr() in allocated:
            return allocate(arguments[0].shape, arguments[0].dtype)
        if name == "clone" and not options:
            return copy(driver.cuMemcpyDtoDAsync_v2, *arguments)
        if name == "cuda" or (name == "to" and str(arguments[-1]).startswith("cuda")):
            copied = copy(driver.cuMemcpyHtoDAsync_v2, arguments[0])
            if not options.get("non_blocking"):
                synchronize()
            return copied
        if name == "is_pinned":
            return bool(driver.stand_in_is_pinned(c_uint64(arguments[0].data_ptr())))
        if name not in ("data_ptr", "__get__", "device", "view", "numel"):
            synchronize()
        return function(*arguments, **options)


for name, replacement in {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "init": lambda: None,
    "current_device": lambda: 0,
    "get_device_capability": lambda device=None: (8, 0),
    "get_device_name": lambda: "Stand-in",
    "current_stream": lambda device=None: current[-1],
    "default_stream": lambda device=None: current[0],
    "stream": use_stream,
    "graph": capture,
    "CUDAGraph": object,
    "Stream": Stream,
    "Event": Event,
    "synchronize": synchronize,
    # The stand-in's streams are as slow as can be already.
    "_sleep": lambda cycles: None,
    "empty_cache": lambda: None,
    "mem_get_info": lambda: (0, 0),
}.items():
    setattr(torch.cuda, name, replacement)
torch._C._cuda_getCurrentRawStream = lambda device: current[-1].cuda_stream
torch.from_dlpack, torch.compile = from_dlpack, lambda function, **_: function
torch.Tensor.record_stream = lambda _, stream: recorded.append(stream)
OnStandIn().__enter__()
