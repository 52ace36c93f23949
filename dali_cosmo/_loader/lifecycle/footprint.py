"""Estimates how much memory a loader's batches take, on the host and on its GPU."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._engines.dali.engine import DaliEngine
from dali_cosmo._engines.engine import EngineOptions
from dali_cosmo._errors import SpecError, format_bytes
from dali_cosmo._graph.graph import gpu_prefetch_depth
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.prefetch.contents import BatchContents
from dali_cosmo._os import machine

if TYPE_CHECKING:  # that module imports this one
    from dali_cosmo._loader.api.config import LoaderConfig

# Output batches on the CPU: one that DALI writes, one that is handed over, one that the user holds.
_CPU_OUTPUT_BATCHES_WITH_DALI = 3
# Output batches on a GPU, beyond those in DALI's queue: the one that the loop gets, its previous
# one, and two that are held for work that may still read them.
_GPU_OUTPUT_BATCHES_OUTSIDE_DALI = 4


def batch_bytes(array_specs: Iterable[ArraySpec], batch_size: int) -> int:
    """The size of a whole batch of these arrays."""
    return batch_size * sum(array_spec.nbytes for array_spec in array_specs)


def estimate_host_bytes(
    config: "LoaderConfig", contents: BatchContents, batches_in_use: int
) -> int:
    """The host memory for the batches being made, those delivered, and the threads' workspaces.

    `batches_in_use` counts those that are read ahead or are inside DALI. Each has the arrays of
    `contents`, which the engine's writers fill from the files, and from which the outputs are made.
    """
    batch_size = config.options.batch_size
    written_specs = [*contents.array_specs, *contents.map_input_specs]
    input_bytes = batches_in_use * batch_bytes(written_specs, batch_size)

    if config.placement.gpu is not None:
        output_batches = 0  # they lie on the GPU
    elif config.needs_dali:
        output_batches = _CPU_OUTPUT_BATCHES_WITH_DALI
    else:
        output_batches = 1  # which the user holds
    output_bytes = output_batches * batch_bytes(config.outputs, batch_size)

    busy_threads = min(config.placement.threads, batches_in_use * batch_size)
    bytes_per_thread = sum(writer.working_bytes for writer in contents.writers)
    return input_bytes + output_bytes + busy_threads * bytes_per_thread


def estimate_gpu_bytes(catalog: Catalog, outputs: Sequence[ArraySpec], batch_size: int) -> int:
    """The most GPU memory that the PyTorch loader needs, worked out without a GPU.

    It serves only the report of `check`: no loader is refused for it. It assumes `DaliEngine`, the
    default on a GPU, and leaves out what a user's `transform` needs for its own work.
    """
    fields = list(catalog.fields.values())
    engine = DaliEngine(catalog, fields, EngineOptions(batch_size, is_on_gpu=True))
    sent_bytes = batch_size * engine.sent_bytes  # what is copied to the GPU for one batch
    working_bytes = batch_size * engine.working_bytes
    depth = gpu_prefetch_depth(sent_bytes)
    output_batches = depth + _GPU_OUTPUT_BATCHES_OUTSIDE_DALI
    return depth * sent_bytes + working_bytes + output_batches * batch_bytes(outputs, batch_size)


def require_host_memory(needed_bytes: int, outputs: Sequence[ArraySpec], options: Options) -> None:
    """Raise a `SpecError` unless so many bytes are available.

    `outputs` and `options` serve only for its message.
    """
    available = machine.available_memory()
    if needed_bytes > available:
        output_bytes = batch_bytes(outputs, options.batch_size)
        raise SpecError(
            f"batch_size: {options.batch_size} samples take {format_bytes(output_bytes)}, and with "
            f"prefetch={options.prefetch} the loader needs {format_bytes(needed_bytes)} of "
            f"memory, but {format_bytes(available)} is available. Lower `batch_size` or "
            "`prefetch`, or `crop`."
        )
