"""What the tests of the hand-over share: both ways to loop in PyTorch, and a stream that stalls."""

import contextlib
import ctypes
import os
import threading

import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from benchmarks import timing
from dali_cosmo import pipeline
from dali_cosmo._graph import cuda
from dali_cosmo.torch import Loader

IS_SIMULATED = bool(os.environ.get("GPU_SIM_HOME"))
INTERFACES = ["Loader", "DALIGenericIterator"]
# The simulator runs a stream's work when something waits for it, or after this many milliseconds.
NEVER_BY_ITSELF = {"GPU_SIM_DELAY_MS": "1000000"}

_CU_STREAM_NON_BLOCKING = 1
_CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
_CU_MEMORYTYPE_DEVICE = 2
_SPIN_UNTIL_SET = b"""
.version 6.0
.target sm_60
.address_size 64
.visible .entry spin(.param .u64 flag) {
    .reg .u64 address;
    .reg .u32 value;
    .reg .pred is_unset;
    ld.param.u64 address, [flag];
again:
    ld.volatile.u32 value, [address];
    setp.eq.u32 is_unset, value, 0;
    @is_unset bra again;
    ret;
}
"""


def endless(interface, spec, batch_size, **options):
    """Make a loader or a pipeline. Give it, and its batches of x, y and index, without end."""
    names = ["x", "y", "index"]
    if interface == "Loader":
        loader = Loader(spec, batch_size, **options)
        return loader, timing.endless(loader)
    pipe = pipeline(spec, batch_size, outputs=names, **options)
    iterator = DALIGenericIterator(pipe, names, auto_reset=True)
    return pipe, map(list.pop, timing.endless(iterator))


@contextlib.contextmanager
def external_stream():
    """A stream that another library makes, and destroys."""
    handle = ctypes.c_void_p()
    with cuda.make_current(0):
        cuda.call("cuStreamCreate", ctypes.byref(handle), _CU_STREAM_NON_BLOCKING)
    yield torch.cuda.ExternalStream(handle.value)
    with cuda.make_current(0):
        cuda.call("cuStreamDestroy_v2", handle)


def delay(times=1):
    """Put the current stream some milliseconds behind. The simulator is slow by itself."""
    if not IS_SIMULATED:
        torch.cuda._sleep(times * 10**7)


def is_on_the_device(address):
    memory_type = ctypes.c_uint()
    with cuda.make_current(0):
        try:
            cuda.call(
                "cuPointerGetAttribute",
                ctypes.byref(memory_type),
                _CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                ctypes.c_void_p(address),
            )
        except RuntimeError:
            return False
    return memory_type.value == _CU_MEMORYTYPE_DEVICE


class Stall:
    """Keeps a stream busy until `end`, as NCCL's kernel does under a pending `irecv`.

    Make it before the loop, since loading a kernel waits for the whole device.
    """

    def __init__(self):
        self._flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        self._kernel = ctypes.c_void_p()
        self.has_ended = False
        if not IS_SIMULATED:
            module = ctypes.c_void_p()
            with cuda.make_current(0):
                cuda.call("cuModuleLoadData", ctypes.byref(module), _SPIN_UNTIL_SET)
                cuda.call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"spin")

    def begin(self, stream, seconds=30):
        """Stall a stream. It ends by itself after `seconds`, so a loop that waits goes on."""
        handle = ctypes.c_void_p(stream.cuda_stream)
        flag = ctypes.c_void_p(self._flag.data_ptr())
        with cuda.make_current(0):
            if IS_SIMULATED:
                cuda.call("cuMemsetD32Async", flag, 1, ctypes.c_size_t(1), handle)
            else:
                arguments = ctypes.byref(ctypes.pointer(flag))
                sizes = [1] * 6  # of the grid and of its block: one thread
                cuda.call("cuLaunchKernel", self._kernel, *sizes, 0, handle, arguments, None)
        timer = threading.Timer(seconds, self.end)
        timer.daemon = True
        timer.start()

    def end(self):
        self.has_ended = True
        self._flag.numpy()[0] = 1
