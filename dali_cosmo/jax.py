"""The JAX loader."""

import atexit
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._graph import cuda
from dali_cosmo._graph.dlpack import AsDlpack
from dali_cosmo._graph.handover import Borrower, Loan, Marks
from dali_cosmo._loader.api.base_loader import BaseLoader
from dali_cosmo._loader.api.config import Framework, default_outputs_of_dict
from dali_cosmo._loader.distributed.devices import Gpus
from dali_cosmo._loader.lifecycle.lifetime import close_all_at_exit
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt
from dali_cosmo._loader.prefetch.through_dali import ThroughDali
from dali_cosmo._spec.spec import Spec

try:
    import jax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.jax needs JAX. Install it with: pip install 'jax[cuda12]'", name=error.name
    ) from error

__all__ = ["Loader"]

# Exit handlers run last in, first out. So this one is registered again, after JAX's, and our
# threads stop before JAX ends its backends.
atexit.register(close_all_at_exit)


class Loader(BaseLoader):
    """Yields this process's batches as dicts of `jax.Array`s, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. Build it after `jax.distributed.initialize`.
    """

    def _describe_framework(self, spec: Spec) -> Framework:
        return Framework(
            default_outputs=default_outputs_of_dict(spec, self._arguments.options),
            gpus=_describe_gpus(),
            has_64_bits=jax.config.jax_enable_x64,
        )

    def _connect(self, runner: Runner) -> BatchAt:
        """Choose how batches become JAX's arrays. None of the three ways copies them."""
        has_64_bits = runner.config.has_64_bits
        gpu = runner.graph.gpu
        if gpu is not None:
            _require_local_gpu(gpu)
            to_array = functools.partial(_loan_to_array, has_64_bits, gpu)
            borrower = _get_borrower(gpu)
            return ThroughDali(runner, to_array, lambda: borrower).batch_at
        if runner.config.needs_dali:
            return ThroughDali(runner, functools.partial(_to_array, has_64_bits)).batch_at
        names = runner.graph.outputs
        runner.prefetcher.tools.convert = functools.partial(_to_arrays, has_64_bits, names)
        return runner.prefetcher.converted_at


def _to_array(has_64_bits: bool, source: Any) -> Any:
    """Wrap anything that speaks DLPack in a `jax.Array`."""
    with jax.enable_x64(has_64_bits):  # our threads do not inherit the loop's setting
        return jax.dlpack.from_dlpack(source)


def _to_arrays(has_64_bits: bool, names: Sequence[str], arrays: dict[str, Array]) -> dict[str, Any]:
    return {name: _to_array(has_64_bits, arrays[name]) for name in names}


def _loan_to_array(has_64_bits: bool, gpu: int, loan: Loan) -> Any:
    return _to_array(has_64_bits, AsDlpack(loan, gpu))


def _list_local_gpus() -> dict[int, Any]:
    """List JAX's GPU devices in this process, by CUDA's numbers."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return {device.local_hardware_id: device for device in gpus}


def _describe_gpus() -> Gpus:
    """Say how many GPUs CUDA sees, and among which of them this process may choose."""
    local_gpus = _list_local_gpus()
    if not local_gpus:
        return Gpus(visible=0, usable=[])
    default_device = jax.config.jax_default_device
    if default_device in (None, "gpu"):
        usable = list(local_gpus)
    else:
        usable = [number for number, device in local_gpus.items() if device == default_device]
    if jax.distributed.is_initialized():
        # Then the process's GPUs are its own, and its place on the node says nothing of them.
        usable = usable[:1]
    return Gpus(visible=cuda.gpu_count(), usable=usable)


def _require_local_gpu(gpu: int) -> None:
    local_gpus = list(_list_local_gpus())
    if gpu not in local_gpus:
        raise SpecError(
            f"device: in this process JAX uses the GPUs {local_gpus}, not GPU {gpu}. "
            "Pass one of jax.local_devices()."
        )


class _ComputationMark:
    """Tells when the work that JAX had queued on a GPU has run, as a CUDA event would.

    JAX hides its stream, but runs a GPU's computations in order. So the result of a tiny one is
    ready only after all the work before it.
    """

    def __init__(self, result: jax.Array) -> None:
        self._result = result

    def has_passed(self) -> bool:
        return bool(self._result.is_ready())

    def wait(self) -> None:
        self._result.block_until_ready()

    def destroy(self) -> None:
        """Do nothing, since JAX frees the result itself."""


@functools.cache
def _get_borrower(gpu: int) -> Borrower:
    """The one `Borrower` for a GPU, which keeps dropped batches until JAX is done with them."""
    compute = _compile_tiny_computation(_list_local_gpus()[gpu])

    def mark_work(_stalled_streams: Container[int]) -> Marks:
        return Marks(on_model=[_ComputationMark(compute())], selected={}, others={})

    return Borrower(gpu, mark_work)


def _compile_tiny_computation(device: Any) -> Callable[[], jax.Array]:
    """Make a function that queues a copy of one value on this device.

    It is compiled ahead, so that neither the loop's mesh nor a trace around it has a say.
    """
    with jax.set_mesh(jax.sharding.Mesh([device], "device")):
        value = jax.device_put(False, device)
        compiled_copy = jax.jit(jax.numpy.copy).lower(value).compile()
        return functools.partial(compiled_copy, value)
