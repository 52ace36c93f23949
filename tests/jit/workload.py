"""A program that runs loaders which need every kernel, in several variants of the generated ones.

It prints a hash of their batches. Given a second folder, it also saves there the LLVM code of every
kernel in the package, and fails if these loaders used no variant of one that is generated.

    python tests/jit/workload.py DATA_FOLDER [CODE_FOLDER]
"""

import hashlib
import importlib
import inspect
import itertools
import sys
from pathlib import Path
from unittest import mock

import h5py
import hdf5plugin
import numpy as np

import dali_cosmo
from dali_cosmo._jit.compiler import Kernel
from dali_cosmo.torch import Loader

SHAPE = (4, 20, 24, 36)  # n, x, y, z: no multiples of a vector's lanes
EVERY_STEP = [
    {"fill_nan": 1},
    {"clip": [0.5, 90]},
    "divide_by_mean",
    "log1p",
    "asinh",
    "log",
    {"yeo_johnson": 0.5},
    {"standardize": {"mean": 1, "std": 2}},
]
COMPRESSIONS = {
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "blosc": hdf5plugin.Blosc(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
}


def write_data(path):
    random = np.random.default_rng(0)
    values = random.uniform(1, 100, SHAPE)
    with h5py.File(path, "w") as file:
        for dtype in ("f2", "f4", "f8", "u1", "i2"):
            file[dtype] = values.astype(dtype)
        file["channels"] = random.uniform(1, 100, (*SHAPE, 3)).astype("f4")
        file["packed"] = values.astype("i4")
        file["packed"].attrs.update(scale_factor=0.5, add_offset=1.0, _FillValue=np.int32(50))
        for name, compression in COMPRESSIONS.items():
            file.create_dataset(name, data=values.astype("i2"), chunks=(1, 7, 9, 36), **compression)
        file.create_dataset("large blosc", data=values, chunks=SHAPE, **hdf5plugin.Blosc())
        file.create_dataset(
            "split channels", data=file["channels"], chunks=(4, 7, 9, 36, 1), compression="gzip"
        )
        file["weight"] = [1.0, 2.0, 3.0, 0.5]


def specs(path):
    def field(dataset, **keys):
        return {"dataset": dataset, "axes": "nxyz", **keys}

    augmented_crops = {
        "files": str(path),
        "crop": 17,
        "periodic": "x",
        "symmetry": {"flip": "xyz", "permute": "xyz"},
        "epoch_size": 16,
    }
    number_types = {
        "half": field("f2", dtype="float16"),
        "single": field("f4", normalize=EVERY_STEP, pad=2),
        "double": field("f8", normalize=EVERY_STEP, dtype="float64"),
        "double_to_half": field("f8", dtype="float16"),
        "tabulated": field("i2", normalize=["log1p"]),
        "mask": field("u1", dtype="int64"),
        "packed": field("packed", normalize=[{"fill_nan": 0}]),
        "mixed": field(["packed", "f4"]),
        "interleaved": field("channels", axes="nxyzc", vectors=[[0, 1, 2]]),
        "planar": field("channels", axes="nxyzc", layout="cxyz", channels=[2, 0]),
    }
    yield {**augmented_crops, "fields": number_types}

    compressed = {name: field(name) for name in COMPRESSIONS}
    yield {**augmented_crops, "fields": {**compressed, "large": field("large blosc")}}

    yield {**augmented_crops, "fields": {"x": field("split channels", axes="nxyzc")}}

    for dataset in ("f2", "f4", "u1"):
        yield {
            **augmented_crops,
            "fields": {"x": field(dataset)},
            "labels": {"weight": {"dataset": "weight"}},
            "weights": "weight",
            "focus": {"field": "x", "above": 98, "chance": 0.5},
        }


def hash_of_batches(path):
    digest = hashlib.sha256()
    for spec, mmap in itertools.product(specs(path), (True, False)):
        with Loader(spec, 4, device="cpu", engine="fused", mmap=mmap) as loader:
            for batch in loader:
                for name in spec["fields"]:
                    digest.update(batch[name].numpy().tobytes())
    return digest.hexdigest()


def find_kernels():
    """Every kernel that is defined in the package, by its full name."""
    package = Path(dali_cosmo.__file__).parent
    kernels = {}
    for path in sorted(package.rglob("*.py")):
        if "Kernel" not in path.read_text():  # spares importing TensorFlow and JAX
            continue
        module_name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        module = importlib.import_module(module_name.removesuffix(".__init__"))
        for kernel in vars(module).values():
            if isinstance(kernel, Kernel):
                kernels[f"{kernel.function.__module__}.{kernel.function.__name__}"] = kernel
    return kernels


def used_variants(kernel):
    """The constants of each variant, from the calls to the kernel's spied-on `address`."""
    parameters = inspect.signature(kernel.function).parameters.values()
    if not any(parameter.kind == parameter.KEYWORD_ONLY for parameter in parameters):
        return [{}]
    variants = {tuple(call.kwargs.items()): call.kwargs for call in kernel.address.call_args_list}
    return list(variants.values())


def main(data_folder, code_folder=None):
    kernels = find_kernels()
    for kernel in kernels.values():
        kernel.address = mock.Mock(wraps=kernel.address)

    path = Path(data_folder, "data.h5")
    write_data(path)
    print(hash_of_batches(path))

    if code_folder is not None:
        for name, kernel in kernels.items():
            variants = used_variants(kernel)
            assert variants, f"No loader here uses {name}. Add a spec that does."
            for number, constants in enumerate(variants):
                Path(code_folder, f"{name}-{number}.ll").write_text(kernel.llvm_code(**constants))


if __name__ == "__main__":
    main(*sys.argv[1:])
