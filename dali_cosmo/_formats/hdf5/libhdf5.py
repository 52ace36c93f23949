"""The few calls into libhdf5 that h5py does not offer, and h5py's global lock."""

import ctypes

import h5py

lock = h5py._objects.phil

_library = ctypes.CDLL(h5py.h5p.__file__)
_EXTENSIBLE_ARRAY = 4
_DONT_FILTER_PARTIAL_CHUNKS = 2


def _ask(function: str, identifier: int) -> int | None:
    answer = ctypes.c_uint()
    call = getattr(_library, function, None)
    with lock:
        failed = call is None or call(ctypes.c_int64(identifier), ctypes.byref(answer)) < 0
    return None if failed else answer.value


def may_have_extensible_index(dataset: h5py.Dataset) -> bool:
    return _ask("H5Dget_chunk_index_type", dataset.id.id) in (None, _EXTENSIBLE_ARRAY)


def may_leave_edges_unfiltered(dataset: h5py.Dataset) -> bool:
    properties = dataset.id.get_create_plist()
    options = _ask("H5Pget_chunk_opts", properties.id)
    return options is None or bool(options & _DONT_FILTER_PARTIAL_CHUNKS)
