"""Train on cosmology simulations in HDF5, Zarr, FITS or .npy, read in place through NVIDIA DALI.

A `Spec` describes the files. The `Loader` of `dali_cosmo.torch`, `.tensorflow` or `.jax` delivers
batches from it, and `Samples` single samples as NumPy arrays. `Mix` trains on several loaders.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from dali_cosmo._errors import DataError, SpecError

__version__ = "0.3.0"
__all__ = ["DataError", "Mix", "Samples", "Spec", "SpecError", "pipeline", "presets"]

# The module that defines each public name. It is imported when the name is first used, so that
# `dali-cosmo --help` does not wait for DALI and LLVM.
_DEFINING_MODULES = {
    "Mix": "dali_cosmo._loader.api.mix",
    "Samples": "dali_cosmo._loader.api.samples",
    "Spec": "dali_cosmo._spec.spec",
    "pipeline": "dali_cosmo._pipeline",
}

if TYPE_CHECKING:
    from dali_cosmo import presets
    from dali_cosmo._loader.api.mix import Mix
    from dali_cosmo._loader.api.samples import Samples
    from dali_cosmo._pipeline import pipeline
    from dali_cosmo._spec.spec import Spec
else:

    def __getattr__(name: str) -> object:
        if name == "presets":
            return _import_module("dali_cosmo.presets")
        if name in _DEFINING_MODULES:
            module = _import_module(_DEFINING_MODULES[name])
            return getattr(module, name)
        raise AttributeError(f"module 'dali_cosmo' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
