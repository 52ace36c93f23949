"""Joins, weights and focus at scale, each beside the same data without them."""

import functools
import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.starts import time_start
from benchmarks.timing import endless, median_seconds, parse_data_folder, time_call
from dali_cosmo import Spec
from dali_cosmo.torch import Loader

FILES = 50_000
FRAMES = 4_000
SIDE = 64  # a frame of float32 is 1 MB
SAMPLES = 10_000_000
_BATCH = 16
_STEPS = 200


def write_snapshots(folder: Path) -> None:
    """Write a run as one file, and again as a file for each frame.

    Most of the latter are hard links, so that the page cache holds them all.
    """
    if (folder / "run.h5").exists():
        return
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    with h5py.File(folder / "run.h5", "w") as whole:
        frames = whole.create_dataset("rho", (FRAMES, SIDE, SIDE, SIDE), np.float32)
        for step in range(FRAMES):
            frame = random.random(frames.shape[1:], np.float32)
            frames[step] = frame
            with h5py.File(folder / f"snap_{step}.h5", "w") as file:
                file["rho"] = frame
    for step in range(FRAMES, FILES):
        os.link(folder / f"snap_{step % FRAMES}.h5", folder / f"snap_{step}.h5")
    os.sync()


def make_specs(folder: Path) -> dict[str, dict[str, Any]]:
    """Three ways to read the run: its files one by one, its files joined, and its one file."""
    files = str(folder / "snap_{step}.h5")
    field = {"dataset": "rho", "axes": "xyz", "normalize": ["log"]}
    frames = {"now": field | {"frames": 0}, "later": field | {"frames": 1}}
    stacked = {name: keys | {"axes": "txyz"} for name, keys in frames.items()}
    common = {"symmetry": {"flip": "xyz", "permute": "xyz"}}
    return {
        "separate": {"files": files, "fields": {"now": field, "later": field}, **common},
        "joined": {"files": files, "join": {"t": "step"}, "fields": frames, **common},
        "one file": {"files": str(folder / "run.h5"), "fields": stacked, **common},
    }


def time_starts_of_a_join(folder: Path) -> None:
    specs = make_specs(folder)
    checkout = Path(__file__).parents[1]
    times: dict[str, list[float]] = {"joined": [], "separate": []}
    with tempfile.TemporaryDirectory() as cache:
        time_start(checkout, cache, specs["one file"])  # to compile
        for attempt, name in itertools.product(range(10), times):
            if attempt == 0:
                shutil.rmtree(Path(cache, "dali_cosmo", "scans"), ignore_errors=True)
            times[name].append(time_start(checkout, cache, specs[name]))
    for name, (first, *later) in times.items():
        usual = statistics.median(later)
        print(f"{FILES:,} files, {name}: first start {first:.1f} s, later {usual:.2f} s")


def _take_steps(batches: Iterator[Any]) -> None:
    for _ in itertools.islice(batches, _STEPS):
        pass


def _take_epoch(loader: Loader) -> None:
    for _ in loader:
        pass


def _rate_of_an_epoch(loader: Loader) -> float:
    return _BATCH * len(loader) / time_call(lambda: _take_epoch(loader))


def _print_rates(title: str, joined: float, one_file: float) -> None:
    ratio = joined / one_file
    print(f"{title}: joined {joined:,.0f} samples/s, one file {one_file:,.0f}: {ratio:.0%}")


def time_reading_a_join(folder: Path) -> None:
    specs = make_specs(folder)
    for path in [folder / "run.h5", *(folder / f"snap_{step}.h5" for step in range(FRAMES))]:
        with open(path, "rb") as file:  # into the page cache
            while file.read(2**22):
                pass
    for mmap in (None, False):
        joined = Loader(specs["joined"], _BATCH, device="cpu", mmap=mmap, cache=None)
        one_file = Loader(specs["one file"], _BATCH, device="cpu", mmap=mmap, cache=None)
        if mmap is None:
            # The one file first, since some machines drop cached pages after an idle minute.
            one_file_rate = _rate_of_an_epoch(one_file)
            _print_rates("first epoch", _rate_of_an_epoch(joined), one_file_rate)
            _take_epoch(joined)
        works = {
            "joined": functools.partial(_take_steps, endless(joined)),
            "one file": functools.partial(_take_steps, endless(one_file)),
        }
        times = median_seconds(works, rounds=9)
        samples = _BATCH * _STEPS
        title = f"later epochs, mmap={mmap}"
        _print_rates(title, samples / times["joined"], samples / times["one file"])
        joined.close()
        one_file.close()


def time_many_weights(path: Path) -> None:
    array = np.random.default_rng(0).random(SAMPLES, np.float32)
    with h5py.File(path, "w") as file:
        file["x"] = np.ones((SAMPLES, 4), np.uint8)
        file["w"] = array
        file["kind"] = (array**4 * 10).astype(np.int8)
    labels = {name: {"dataset": name} for name in ("w", "kind")}
    spec = Spec(files=path, fields={"x": {"dataset": "x", "axes": "nx"}}, labels=labels)
    kinds = {"none": None, "an array": array, "a label": "w", "a balance": {"balance": "kind"}}

    def start_loader(weights: Any) -> Loader:
        loader = Loader(spec.replace(weights=weights), 256, device="cpu")
        next(iter(loader))
        return loader

    def start_and_close(weights: Any) -> None:
        start_loader(weights).close()

    def start_next_epoch(loader: Loader, epochs: Iterator[int]) -> None:
        loader.set_epoch(next(epochs))
        next(iter(loader))

    for name, weights in kinds.items():
        works = {
            "built": functools.partial(start_and_close, weights),
            "epoch": functools.partial(start_next_epoch, start_loader(weights), itertools.count(1)),
        }
        times = median_seconds(works)
        print(
            f"{SAMPLES:,} samples, weights from {name}: first batch after {times['built']:.2f} s, "
            f"and in a later epoch after {1e3 * times['epoch']:.1f} ms"
        )


def time_scan_for_focus(folder: Path) -> None:
    """Time the scan that `focus` needs, beside a new loader that delivers each frame as stored."""
    field = {"dataset": "rho", "axes": "nxyz"}
    spec = Spec(files=folder / "run.h5", fields={"x": field})
    summaries = Path(os.environ["XDG_CACHE_HOME"], "dali_cosmo", "targets")

    def build(share: float) -> None:
        focus = {"field": "x", "above": 1 - share}
        Loader(spec.replace(crop=16, focus=focus), _BATCH, device="cpu").close()

    def scan(share: float) -> None:
        shutil.rmtree(summaries, ignore_errors=True)
        build(share)

    def read() -> None:
        with Loader(spec, _BATCH, train=False, device="cpu") as loader:
            _take_epoch(loader)

    works = {"reading": read}
    for share in (1e-4, 0.01, 0.5):
        works[f"{share:.2%} of cells above"] = functools.partial(scan, share)
    times = median_seconds(works)
    stored_gb = FRAMES * SIDE**3 * 4 / 1e9
    for name, seconds in times.items():
        print(
            f"{name}: {stored_gb / seconds:.1f} GB/s, {times['reading'] / seconds:.0%} of reading"
        )
    size = sum(path.stat().st_size for path in summaries.iterdir())
    loading = time_call(lambda: build(0.5))
    print(f"The last summary takes {size / 1e6:.0f} MB, and {loading:.2f} s to load")


def main() -> None:
    folder = parse_data_folder(__doc__)
    write_snapshots(folder / "snapshots")
    time_starts_of_a_join(folder / "snapshots")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        time_reading_a_join(folder / "snapshots")
        time_many_weights(folder / "weights.h5")
        time_scan_for_focus(folder / "snapshots")


if __name__ == "__main__":
    main()
