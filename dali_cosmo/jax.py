"""The JAX loader."""

import atexit
import functools
from collections.abc import Callable, Sequence
from typing import Any

from dali_cosmo._arrays import Array
from dali_cosmo._errors import SpecError
from dali_cosmo._graph import cuda
from dali_cosmo._graph.dlpack import AsDlpack
from dali_cosmo._graph.handover import Borrower, Loan, Marks
from dali_cosmo._loader.api.base import BaseLoader
from dali_cosmo._loader.api.config import Framework, in_a_dict
from dali_cosmo._loader.distributed.devices import Gpus
from dali_cosmo._loader.lifecycle.lifetime import end_all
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

atexit.register(end_all)  # again, so that our threads stop before JAX ends its backends


class _Mark:
    """JAX hides its stream, but runs a GPU's computations in order. So a tiny one is a mark."""

    def __init__(self, result: jax.Array) -> None:
        self.has_passed, self.wait = result.is_ready, result.block_until_ready

    def destroy(self) -> None:
        pass


def _own_gpus() -> dict[int, Any]:
    """JAX's devices in this process, by CUDA's numbers."""
    return {each.local_hardware_id: each for each in jax.local_devices() if each.platform == "gpu"}


def _tiny_computation(device: Any) -> Callable[[], jax.Array]:
    """Compiled ahead, so that neither the loop's mesh nor a trace around it has a say."""
    with jax.set_mesh(jax.sharding.Mesh([device], "own")):
        anything = jax.device_put(False, device)
        return functools.partial(jax.jit(jax.numpy.copy).lower(anything).compile(), anything)


@functools.cache
def _borrower(gpu: int) -> Borrower:
    compute = _tiny_computation(_own_gpus()[gpu])
    return Borrower(gpu, lambda _stalled: Marks([_Mark(compute())], selected={}, others={}))


def _as_array(has_64_bits: bool, source: Any) -> Any:
    with jax.enable_x64(has_64_bits):  # our threads do not inherit the loop's setting
        return jax.dlpack.from_dlpack(source)


def _as_arrays(has_64_bits: bool, names: Sequence[str], arrays: dict[str, Array]) -> dict[str, Any]:
    return {name: _as_array(has_64_bits, arrays[name]) for name in names}


class Loader(BaseLoader):
    """Yields this process's batches as dicts of `jax.Array`s, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. Build it after `jax.distributed.initialize`.
    """

    def _framework(self, spec: Spec) -> Framework:
        gpus, chosen = _own_gpus(), jax.config.jax_default_device
        usable = [number for number, own in gpus.items() if chosen in (None, "gpu", own)]
        # Then the process's GPUs are its own, and its place on the node says nothing of them.
        usable = usable[:1] if jax.distributed.is_initialized() else usable
        seen = Gpus(cuda.gpu_count() if gpus else 0, usable)
        return Framework(in_a_dict(spec), seen, has_64_bits=jax.config.jax_enable_x64)

    def _connect(self, runner: Runner) -> BatchAt:
        has_64_bits, gpu = runner.config.has_64_bits, runner.graph.gpu
        wrap = functools.partial(_as_array, has_64_bits)
        if gpu is None and runner.config.needs_dali:
            return ThroughDali(runner, wrap).batch_at
        if gpu is None:
            runner.prefetcher.tools.convert = functools.partial(
                _as_arrays, has_64_bits, runner.graph.outputs
            )
            return runner.prefetcher.converted_at
        if gpu not in _own_gpus():
            raise SpecError(
                f"device: in this process JAX uses the GPUs {list(_own_gpus())}, not GPU {gpu}. "
                "Pass one of jax.local_devices()."
            )

        def on_gpu(loan: Loan) -> Any:
            return wrap(AsDlpack(loan, gpu))

        borrower = _borrower(gpu)
        return ThroughDali(runner, on_gpu, lambda: borrower).batch_at
