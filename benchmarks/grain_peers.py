"""JAX's own loader, Grain, over h5py."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from benchmarks.case import Case, Draw
from benchmarks.contender import Batches, Delivery, Setup
from benchmarks.peers import ENDLESS, Stored, Transformed

Setting = str  # such as "2 threads"


def list_settings(cores: int) -> list[Setting]:
    settings = []
    for kind in ("threads", "processes"):
        settings += [f"{cores} {kind}", f"{2 * cores} {kind}"]
    return settings


def _run_grain(setup: Setup, dataset: Transformed, setting: Setting) -> Batches:
    import grain
    import jax
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # its processes read flags, which only absl's own `main` parses
    count = int(setting.split()[0])
    in_processes = setting.endswith("processes")
    positions = grain.MapDataset.range(setup.first, setup.first + ENDLESS)
    batches = positions.map(dataset.__getitem__).batch(setup.case.batch_size)
    threads = 1 if in_processes else count
    batches = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))
    if in_processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=count))
    device = jax.local_devices(backend="cpu" if setup.gpu is None else "gpu")[setup.gpu or 0]
    iterator = iter(batches)
    try:
        for step, fields in enumerate(iterator):
            on_device = jax.block_until_ready(jax.device_put(fields, device, may_alias=True))
            yield Delivery(on_device, functools.partial(setup.draws, step))
            del fields, on_device
    finally:
        iterator.close()


def with_numpy(setup: Setup, setting: Setting) -> Batches:
    return _run_grain(setup, Transformed(setup), setting)


def with_jax_in_loop(setup: Setup, setting: Setting) -> Batches:
    """Grain only reads. One compiled function applies each batch's symmetries and normalises."""
    import jax

    case = setup.case
    symmetries, transform = _compile_transform(type(case), case.folder, case.is_small)
    for fields, draws in _run_grain(setup, Stored(setup), setting):
        numbers = [symmetries.index((draw.order, draw.flips)) for draw in draws()]
        transformed = [transform(field, numbers) for field in fields]
        yield Delivery(jax.block_until_ready(transformed), draws)
        del transformed


@functools.cache
def _compile_transform(
    case_class: type[Case], *arguments: Any
) -> tuple[list[Any], Callable[..., Any]]:
    """All (order, flips), and a function of a field and of each row's number among them."""
    import jax
    import jax.numpy as jnp

    case = case_class(*arguments)
    all_flips = itertools.product((False, True), repeat=3)
    symmetries = list(itertools.product(case.orders(), all_flips))

    def apply_symmetry(draw: Draw, sample: Any) -> Any:
        return jnp.flip(sample.transpose(case.transposition(draw.order)), case.mirrored_axes(draw))

    def transform(field: Any, numbers: list[int]) -> Any:
        branches = []
        for order, flips in symmetries:
            branches.append(functools.partial(apply_symmetry, Draw(0, (), order, flips)))
        rows = []
        for number, row in zip(numbers, field, strict=True):
            rows.append(jax.lax.switch(number, branches, row))
        return case.normalize(jnp.stack(rows).astype("float32"), jnp)

    return symmetries, jax.jit(transform)
