"""Writing test files, and running loaders and programs."""

import contextlib
import importlib
import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from dali_cosmo import DataError, Spec
from dali_cosmo._arrays import pad_to_rank
from dali_cosmo._formats.hdf5.describe import describe_by_name
from dali_cosmo._formats.hdf5.files import with_file
from dali_cosmo._read.cache.quota import Use
from dali_cosmo._read.reader import Reader
from dali_cosmo._read.routes import route_of
from dali_cosmo._read.sources.ram import CachePlan, RamPlan

ROOT = Path(__file__).parents[1]
DRAWS = ["index", "valid", "origin", "symmetry"]
ALL_48 = {"flip": "xyz", "permute": "xyz"}
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
]


def write(path, datasets, **storage):
    """Write an HDF5 file, and give its path. `storage` is for h5py's `create_dataset`."""
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **storage)
    return str(path)


def save_spec(folder, **keys):
    """Save a spec, and give its path."""
    Spec(**keys).save(folder / "spec.yaml")
    return folder / "spec.yaml"


def noise(shape, dtype, seed=0):
    """Positive values, which differ in every byte that the type has."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng(seed)
    if dtype.kind == "f":
        return random.uniform(0.01, 100, shape).astype(dtype)
    return random.integers(1, min(np.iinfo(dtype).max, 2**40), shape).astype(dtype)


def close(actual, expected, rtol=3e-6, atol=0.0):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def numbered_shards(folder, lengths, side=4, **storage):
    """Write a file for each length, and give the spec. Sample i, and its label, hold only i."""
    first = 0
    for number, length in enumerate(lengths):
        numbers = np.arange(first, first + length, dtype="f4")
        cubes = np.broadcast_to(numbers.reshape(-1, 1, 1, 1), (length, side, side, side))
        with h5py.File(folder / f"rec{number}.h5", "w") as file:
            file["number"] = numbers
            file.create_dataset("cube", data=cubes, **storage)
        first += length
    return {
        "files": str(folder / "rec*.h5"),
        "fields": {"x": {"dataset": "cube", "axes": "nxyz"}},
        "labels": {"y": {"dataset": "number"}},
    }


def loader_class(framework):
    pytest.importorskip(framework)
    return importlib.import_module(f"dali_cosmo.{framework}").Loader


def error_of(framework, own=DataError):
    """What an error in the reading threads arrives as."""
    if framework == "tensorflow":
        return pytest.importorskip(framework).errors.OpError
    return own


def as_numpy(tensor):
    return tensor.cpu().numpy() if hasattr(tensor, "detach") else np.asarray(tensor)


def one_epoch(framework, spec, batch_size, names, **options):
    """The named outputs and the draws, each joined over an epoch."""
    names = [*names, *DRAWS]
    with loader_class(framework)(spec, batch_size, outputs=names, **options) as loader:
        batches = [list(map(as_numpy, batch)) for batch in loader]
        assert len(batches) == len(loader)
    outputs = zip(*batches, strict=True)
    return {name: np.concatenate(arrays) for name, arrays in zip(names, outputs, strict=True)}


def environment(**extra):
    """The variables for a process that imports this checkout and these tests' modules."""
    folders = [str(ROOT), str(ROOT / "tests")]
    if os.environ.get("PYTHONPATH"):
        folders.append(os.environ["PYTHONPATH"])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), **extra}


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(command, cwd=None, check=True, **variables):
    """Run a command to its end, with some more environment variables."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=240,
    )
    if check:
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    assert "gpu-sim: refused" not in result.stderr
    return result


def start(command, **variables):
    """Start a command, with pipes to talk to it."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def describe_stored(path, name="v"):
    """The `StoredArray` of an HDF5 dataset."""
    return with_file(str(path), lambda file: describe_by_name(file, name))


def reader_of(*arrays, cache=None, **options):
    """A reader of some arrays, and of the sources of those that are virtual."""
    all_arrays = []
    for array in arrays:
        all_arrays += array.list_with_sources()
    if cache != "ram":
        return Reader(all_arrays, cache_folder=cache, **options)
    reader = Reader(all_arrays, **options)
    entry_shapes = {}
    for number, array in enumerate(all_arrays):
        if array.mappings is None and array.nbytes:  # two chunks on each axis, or 100 cells
            lengths = 2 * np.array(array.chunks or [50] * len(array.shape))
            entry_shapes[number] = pad_to_rank(np.minimum(lengths, array.shape).tolist(), 1)
    reader.sources.keep_in_ram(RamPlan(CachePlan(entry_shapes, Use.ASKED_FOR, max_bytes=None)))
    return reader


def read_hyperslab(reader, storage, window=None):
    """Read a hyperslab, which is a range for each axis; by default, the whole array."""
    window = window or tuple(map(range, storage.shape))
    out = np.full([len(cells) for cells in window], 99, storage.dtype.newbyteorder("="))
    reader.read_cells(reader.arrays.index(storage), window, out)
    return out


def random_hyperslab(shape, random):
    """A random hyperslab, which may be strided."""
    bounds = [sorted(random.choice(size + 1, 2, replace=False).tolist()) for size in shape]
    return tuple(range(*pair, int(random.choice([1, 1, 2, 3]))) for pair in bounds)


def as_slices(window):
    return tuple(slice(cells.start, cells.stop, cells.step) for cells in window)


def assert_reads(path, expected, route=None, name="v"):
    """Check a dataset, whole and in random hyperslabs, through mmap, pread and the RAM cache."""
    storage = describe_stored(path, name)
    random = np.random.default_rng(0)
    assert route in (None, route_of(storage).name), route_of(storage)
    for options in ({"mmap": True}, {"mmap": False}, {"cache": "ram"}):
        reader = reader_of(storage, **options)
        for window in [None, *(random_hyperslab(expected.shape, random) for _ in range(4))]:
            wanted = expected[as_slices(window)] if window else expected
            np.testing.assert_array_equal(read_hyperslab(reader, storage, window), wanted)
        reader.close()


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def rewrite_unnoticed(path):
    """Zero a file but keep its size and time, so that the old values can come only from a cache."""
    before = os.stat(path)
    overwrite(path, 0, bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def damage_chunk(path, name, number):
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(number)
    overwrite(path, chunk.byte_offset + chunk.size // 2, b"\x5a\xa5\x5a")


def indices(batches):
    """The numbers of all the samples in some batches, in order."""
    numbers = []
    for batch in batches:
        numbers += batch["index"].tolist()
    return numbers


def joined(lists):
    return list(itertools.chain.from_iterable(lists))


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in sockets]


def run_together(command, variables_of_each, **shared):
    """Run a process for each set of variables, and return the first one's output."""
    with ThreadPoolExecutor(len(variables_of_each)) as pool:
        runs = [pool.submit(run, command, **variables, **shared) for variables in variables_of_each]
    results = [future.result() for future in runs]
    return results[0]


def run_jax_processes(command, count=2, **shared):
    """Run JAX processes as `srun` would, whose variables `jax.distributed.initialize` reads."""
    pytest.importorskip("jax")
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_NTASKS": str(count),
        "SLURM_STEP_NUM_TASKS": str(count),
        "JAX_COORDINATOR_ADDRESS": free_addresses(1)[0],
        "JAX_PLATFORMS": "cpu",
    }
    tasks = [{"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(count)]
    return run_together(command, tasks, **job, **shared)


def horovodrun(*script):
    """Run a script on two ranks. Horovod needs its own environment: see docs/distributed.md."""
    pytest.importorskip("horovod")
    launcher = Path(sys.executable).with_name("horovodrun")
    return run([launcher, "-np", 2, "-H", "127.0.0.1:2", sys.executable, *script])


def run_tensorflow_workers(command):
    """Run two TensorFlow workers on this machine, and return the first one's output."""
    pytest.importorskip("tensorflow")
    cluster = {"worker": free_addresses(2)}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    return run_together(command, [{"TF_CONFIG": json.dumps(config)} for config in configs])


def with_dimensions(dataset, **coordinates):
    """Name a dataset's axes as netCDF does. Each is None, values, or (values, units)."""
    for axis, (name, given) in enumerate(coordinates.items()):
        if given is None:
            dataset.dims[axis].label = name
            continue
        values, units = given if isinstance(given, tuple) else (given, None)
        if name not in dataset.parent:
            dataset.parent.create_dataset(name, data=values).make_scale(name)
            if units:
                dataset.parent[name].attrs["units"] = units
        dataset.dims[axis].attach_scale(dataset.parent[name])


def packed_runs_with_a_gap(folder):
    """The files of stored/spec-1-runs.yaml: 12 runs of 6 frames, and a table row for every 3."""
    with h5py.File(folder / "runs.h5", "w") as file:
        file["v"] = np.arange(12 * 6 * 4, dtype="i2").reshape(12, 6, 4)
        file["v"].attrs["scale_factor"] = 0.5
        times = [0, 6, 12, 48, 54, 60], "hours since 2000-01-01"
        with_dimensions(file["v"], run=None, time=times, x=None)
    np.savetxt(folder / "params.txt", [0.1, 0.2, 0.3, 0.4])


def make_entries_small(monkeypatch):
    """Give small files many entries, parts and blocks in RAM, as large ones have."""
    monkeypatch.setattr("dali_cosmo._read.cache.entry_shapes._SAMPLE_BYTES_IN_ENTRY", 500)
    monkeypatch.setattr("dali_cosmo._read.cache.entry_shapes._SHORT_STRIDE", 200)
    monkeypatch.setattr("dali_cosmo._read.cache.policy.USUAL_LEAST_BYTES", 2000)
    monkeypatch.setattr("dali_cosmo._read.cache.entries._PART_BYTES", 700)
