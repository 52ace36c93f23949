"""Joins, weights and focus at scale, each beside the same data without them."""

import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.starts import start
from benchmarks.timing import data_folder, endless, medians, seconds
from dali_cosmo import Spec
from dali_cosmo.torch import Loader

FILES, FRAMES, SIDE = 50_000, 4_000, 64  # a frame of float32 is 1 MB
SAMPLES = 10_000_000
_BATCH, _STEPS = 16, 200


def snapshots(folder: Path) -> None:
    """Most of the files are hard links, so that the page cache holds them all."""
    if (folder / "run.h5").exists():
        return
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    with h5py.File(folder / "run.h5", "w") as whole:
        frames = whole.create_dataset("rho", (FRAMES, SIDE, SIDE, SIDE), np.float32)
        for step in range(FRAMES):
            frames[step] = frame = random.random(frames.shape[1:], np.float32)
            with h5py.File(folder / f"snap_{step}.h5", "w") as file:
                file["rho"] = frame
    for step in range(FRAMES, FILES):
        os.link(folder / f"snap_{step % FRAMES}.h5", folder / f"snap_{step}.h5")
    os.sync()


def specs_of(folder: Path) -> dict[str, dict[str, Any]]:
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


def starts_of_a_join(folder: Path) -> None:
    specs, checkout = specs_of(folder), Path(__file__).parents[1]
    times: dict[str, list[float]] = {"joined": [], "separate": []}
    with tempfile.TemporaryDirectory() as cache:
        start(checkout, cache, specs["one file"])  # to compile
        for turn, name in itertools.product(range(10), times):
            if not turn:
                shutil.rmtree(Path(cache, "dali_cosmo", "scans"), ignore_errors=True)
            times[name].append(start(checkout, cache, specs[name]))
    for name, (first, *later) in times.items():
        usual = statistics.median(later)
        print(f"{FILES:,} files, {name}: first start {first:.1f} s, later {usual:.2f} s")


def _some_batches(loader: Loader) -> Callable[[], object]:
    batches = endless(loader)
    return lambda: sum(1 for _ in itertools.islice(batches, _STEPS))


def _one_epoch(loader: Loader) -> Callable[[], object]:
    return lambda: sum(1 for _ in loader)


def _compare(what: str, joined: float, one: float) -> None:
    print(f"{what}: joined {joined:,.0f} samples/s, one file {one:,.0f}: {joined / one:.0%}")


def reading_a_join(folder: Path) -> None:
    specs = specs_of(folder)
    for path in [folder / "run.h5", *(folder / f"snap_{step}.h5" for step in range(FRAMES))]:
        with open(path, "rb") as file:  # into the page cache
            while file.read(2**22):
                pass
    for mmap in (None, False):
        loaders = {
            n: Loader(specs[n], _BATCH, device="cpu", mmap=mmap) for n in ("joined", "one file")
        }
        if mmap is None:
            # The one file first, since some machines drop cached pages after an idle minute.
            in_turn = reversed(loaders.values())
            one, joined = (_BATCH * len(own) / seconds(_one_epoch(own)) for own in in_turn)
            _compare("first epoch", joined, one)
            _one_epoch(loaders["joined"])()
        times = medians({name: _some_batches(loader) for name, loader in loaders.items()}, rounds=9)
        _compare(f"later epochs, mmap={mmap}", *(_BATCH * _STEPS / each for each in times.values()))
        for loader in loaders.values():
            loader.close()


def many_weights(path: Path) -> None:
    weights = np.random.default_rng(0).random(SAMPLES, np.float32)
    with h5py.File(path, "w") as file:
        file["x"], file["w"] = np.ones((SAMPLES, 4), np.uint8), weights
        file["kind"] = (weights**4 * 10).astype(np.int8)
    labels = {name: {"dataset": name} for name in ("w", "kind")}
    spec = Spec(files=path, fields={"x": {"dataset": "x", "axes": "nx"}}, labels=labels)
    kinds = {"none": None, "an array": weights, "a label": "w", "a balance": {"balance": "kind"}}

    def first_batch(given: Any) -> Loader:
        next(iter(loader := Loader(spec.replace(weights=given), 256, device="cpu")))
        return loader

    for name, given in kinds.items():
        loader, epochs = first_batch(given), itertools.count(1)
        times = medians(
            {
                "built": lambda given=given: first_batch(given).close(),
                "epoch": lambda own=loader, e=epochs: (own.set_epoch(next(e)), next(iter(own))),
            }
        )
        print(
            f"{SAMPLES:,} samples, weights from {name}: first batch after {times['built']:.2f} s, "
            f"and in a later epoch after {1e3 * times['epoch']:.1f} ms"
        )


def scan_for_focus(folder: Path) -> None:
    """Beside it, a new loader delivers each frame once, as it is stored."""
    field = {"dataset": "rho", "axes": "nxyz"}
    spec = Spec(files=folder / "run.h5", fields={"x": field})
    saved = Path(os.environ["XDG_CACHE_HOME"], "dali_cosmo", "targets")

    def build(share: float) -> None:
        focus = {"field": "x", "above": 1 - share}
        Loader(spec.replace(crop=16, focus=focus), _BATCH, device="cpu").close()

    def scan(share: float) -> None:
        shutil.rmtree(saved, ignore_errors=True)
        build(share)

    def read() -> None:
        with Loader(spec, _BATCH, train=False, device="cpu") as loader:
            sum(1 for _ in loader)

    scans = {f"{share:.2%} of cells above": lambda s=share: scan(s) for share in (1e-4, 0.01, 0.5)}
    times = medians({"reading": read, **scans})
    for name, taken in times.items():
        speed = FRAMES * SIDE**3 * 4 / 1e9 / taken
        print(f"{name}: {speed:.1f} GB/s, {times['reading'] / taken:.0%} of reading")
    size = sum(path.stat().st_size for path in saved.iterdir())
    later = seconds(lambda: build(0.5))
    print(f"The last summary takes {size / 1e6:.0f} MB, and {later:.2f} s to load")


def main() -> None:
    folder = data_folder(__doc__)
    snapshots(folder / "snapshots")
    starts_of_a_join(folder / "snapshots")
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["XDG_CACHE_HOME"] = empty_cache
        reading_a_join(folder / "snapshots")
        many_weights(folder / "weights.h5")
        scan_for_focus(folder / "snapshots")


if __name__ == "__main__":
    main()
