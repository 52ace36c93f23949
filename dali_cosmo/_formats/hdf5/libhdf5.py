"""The few calls into libhdf5 that h5py does not offer, and h5py's global lock."""

import ctypes

import h5py

lock = h5py._objects.phil

# Names are looked up through one of h5py's modules, and so in the very libhdf5 that it is using.
_library = ctypes.CDLL(h5py.h5p.__file__)
_H5D_CHUNK_IDX_EARRAY = 4
_H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS = 2


def may_have_extensible_index(dataset: h5py.Dataset) -> bool:
    """Whether the dataset's chunk index is an extensible array. True also if HDF5 cannot tell."""
    index_type = _call_getter("H5Dget_chunk_index_type", dataset.id.id)
    return index_type is None or index_type == _H5D_CHUNK_IDX_EARRAY


def may_leave_edges_unfiltered(dataset: h5py.Dataset) -> bool:
    """Whether partial chunks at the edges skip the filters. True also if HDF5 cannot tell."""
    properties = dataset.id.get_create_plist()  # its identifier is valid only while this lives
    options = _call_getter("H5Pget_chunk_opts", properties.id)
    return options is None or bool(options & _H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS)


def _call_getter(name: str, identifier: int) -> int | None:
    """Call `herr_t name(hid_t, unsigned *result)`. None if it fails, or if libhdf5 lacks it."""
    function = getattr(_library, name, None)
    if function is None:
        return None
    result = ctypes.c_uint()
    with lock:
        status = function(ctypes.c_int64(identifier), ctypes.byref(result))
    if status < 0:
        return None
    return result.value
