"""How much memory a loader takes, on the host and on its GPU."""

from collections.abc import Iterable, Sequence

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.dali.engine import DaliEngine
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._errors import SpecError, in_units
from dali_cosmo._graph.graph import depth_on_a_gpu
from dali_cosmo._loader.api.options import Options
from dali_cosmo._os import machine as _machine


def require_host_memory(needed: int, outputs: Sequence[ArraySpec], options: Options) -> None:
    if needed > (available := _machine.available_memory()):
        delivered = in_units(batch_bytes(outputs, options.batch_size))
        raise SpecError(
            f"batch_size: {options.batch_size} samples take {delivered}, and with "
            f"prefetch={options.prefetch} the loader needs {in_units(needed)} of memory, but "
            f"{in_units(available)} is available. Lower `batch_size` or `prefetch`, or `crop`."
        )


def batch_bytes(array_specs: Iterable[ArraySpec], batch_size: int) -> int:
    return batch_size * sum(array_spec.nbytes for array_spec in array_specs)


def gpu_bytes(catalog: Catalog, outputs: Sequence[ArraySpec], batch_size: int) -> int:
    """The most GPU memory that the PyTorch loader needs, worked out without a GPU."""
    engine = DaliEngine(
        catalog, list(catalog.fields.values()), EngineOptions(batch_size, is_on_gpu=True)
    )
    depth = depth_on_a_gpu(batch_size * engine.sent_bytes)
    working = depth * engine.sent_bytes + engine.working_bytes
    # Beyond the pipeline's: the batch that the loop gets, its previous one, and two that are held
    # for work that may still read them.
    return batch_size * working + (depth + 4) * batch_bytes(outputs, batch_size)
