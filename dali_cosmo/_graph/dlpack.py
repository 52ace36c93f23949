"""Presents a loan of GPU memory as DLPack, for frameworks that would not keep a `Loan` alive.

We let NumPy make the DLPack capsule, for an array that it takes for host memory and never reads,
and then correct the device in the capsule. So it is NumPy's deleter that drops the loan, and no
Python code runs when the framework frees the tensor.
"""

import ctypes
from typing import Any

import numpy as np

from dali_cosmo._graph.handover import Loan

_CUDA_DEVICE_TYPE = 2  # DLPack's kDLCUDA
_CAPSULE_NAME = b"dltensor"


class _TensorHeader(ctypes.Structure):
    """The first members of a DLManagedTensor. The device is its type and its number."""

    _fields_ = (("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2))


_GetPointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_TensorHeader), ctypes.py_object, ctypes.c_char_p)
_get_capsule_pointer = _GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))


class AsDlpack:
    """What a framework's `from_dlpack` takes. The loan lasts as long as the tensor made from it."""

    def __init__(self, loan: Loan, gpu: int) -> None:
        self._loan = loan
        self._gpu = gpu
        self.__array_interface__ = {**loan.__cuda_array_interface__, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA_DEVICE_TYPE, self._gpu

    def __dlpack__(self, **_: Any) -> Any:
        """Make the capsule. It ignores `stream`: the values are there, so nothing need wait."""
        capsule = np.asarray(self).__dlpack__()
        header = _get_capsule_pointer(capsule, _CAPSULE_NAME).contents
        header.device[:] = self.__dlpack_device__()
        return capsule
