"""Which contenders are timed for a case, and the settings that each one tries."""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import grain_peers, limits, ours, peers, stock_dali, well
from benchmarks.contender import Contender, Setup, has_jax_for_gpus

# A result's ratio is its speed over that of the fastest of these.
BASELINES = (
    "DataLoader",
    "DataLoader, torch in workers",
    "DataLoader, torch in the loop",
    "the-well",
)
_WORKERS_ON_SLOW_STORAGE = 8
_NO_SETTINGS = [None]


class Entry(NamedTuple):
    """A contender, with the settings of which its best is timed."""

    contender: Contender
    settings: list[Any]
    checkout: Path | None = None  # another checkout of this project, in which it runs


def list_entries(setup: Setup) -> dict[str, Entry]:
    """Every contender that is installed and can do the case, by its name in the results."""
    cores = setup.cores
    case = setup.case
    if cores <= 2:
        workers = [0, cores, 2 * cores]
    else:
        workers = [cores // 2, cores]
    if case.symmetric_axes:
        symmetry_methods = ["warp_affine", "transposes"]
    else:
        symmetry_methods = ["plain"]

    entries = {
        "dali_cosmo": Entry(ours.in_torch, _NO_SETTINGS),
        "dali_cosmo, mmap=False": Entry(ours.unmapped, _NO_SETTINGS),
        "dali_cosmo, DALI's iterator": Entry(ours.through_dalis_iterator, _NO_SETTINGS),
        **_list_hardware_limits(setup),
        "DataLoader": Entry(peers.dataloader, workers),
    }
    if case.is_plain:
        source_settings = [(cores, method) for method in symmetry_methods]
        entries |= {
            "DataLoader, torch in workers": Entry(peers.dataloader_with_torch_in_workers, workers),
            "DataLoader, torch in the loop": Entry(peers.dataloader_with_torch_in_loop, workers),
            "DALI, external source": Entry(stock_dali.external_source, source_settings),
            "DALI, .npy": Entry(stock_dali.npy_reader, symmetry_methods),
        }
    if case.name == "well" and importlib.util.find_spec("the_well"):
        entries["the-well"] = Entry(well.the_wells_loader, sorted({1, *workers}))
    if case.name == "nyx":
        entries["DataLoader, from RAM"] = Entry(peers.dataloader_from_ram, workers)
    if importlib.util.find_spec("tensorflow"):
        entries["dali_cosmo, TensorFlow"] = Entry(ours.in_tensorflow, _NO_SETTINGS)
        entries["tf.data"] = Entry(peers.tf_data, workers)

    has_grain = case.name == "cosmoflow" and importlib.util.find_spec("grain")
    if setup.gpu is None:
        runs_jax = has_grain
    else:
        runs_jax = has_jax_for_gpus()
    if runs_jax:
        entries["dali_cosmo, JAX"] = Entry(ours.in_jax, _NO_SETTINGS)
    if runs_jax and has_grain:
        grain_settings = grain_peers.list_settings(cores)
        entries["Grain"] = Entry(grain_peers.with_numpy, grain_settings)
        entries["Grain, JAX in the loop"] = Entry(grain_peers.with_jax_in_loop, grain_settings)
    entries["dali_cosmo, host feed"] = Entry(ours.host_feed, _NO_SETTINGS)
    return entries


def list_entries_on_slow_storage(setup: Setup) -> dict[str, Entry]:
    """Our loader without memory maps, and the baselines with many workers."""
    entries = {"dali_cosmo, mmap=False": Entry(ours.unmapped, _NO_SETTINGS)}
    for name, entry in list_entries(setup).items():
        if name in BASELINES:
            entries[name] = entry._replace(settings=[_WORKERS_ON_SLOW_STORAGE])
    return entries


def _list_hardware_limits(setup: Setup) -> dict[str, Entry]:
    entries = {
        "limit: copy of the samples": Entry(limits.sample_copy, ["NumPy", "streaming"]),
        "limit: memory copy": Entry(limits.memory_copy, _NO_SETTINGS),
    }
    if setup.gpu is None:
        entries["limit: least memory traffic"] = Entry(limits.least_traffic, _NO_SETTINGS)
    else:
        entries["limit: host to device"] = Entry(limits.host_to_device, _NO_SETTINGS)
        entries["limit: copy and send"] = Entry(limits.copy_and_send, _NO_SETTINGS)
    if setup.case.fresh().compressed_chunks():
        entries["limit: decoding alone"] = Entry(limits.decoding, _NO_SETTINGS)
    return entries
