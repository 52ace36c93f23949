"""Random layouts, specs and ways of caching, against plain NumPy."""

import itertools
import re
import warnings

import numpy as np
import pytest
import reference
from support import DRAWS, as_numpy, loader_class, make_entries_small, write

from dali_cosmo import Mix, SpecError

ROWS = 6  # in each of two runs of files
FRAMES = 6
SHAPE = (ROWS, FRAMES, 2, 24, 20)
AXES = "ntcxy"


class Case:
    """Files with random chunks, a spec for them, and a loader's options."""

    def __init__(self, seed, folder):
        self._random = np.random.default_rng(seed)
        self.values = self._random.integers(1, 1000, (2, *SHAPE)).astype("f4")
        self.spec = self._write_files(folder)
        field = self.spec["fields"]["x"]
        self.window = self.pick(1, 3)
        field["frames"] = [0, self.window]
        field["layout"] = "tcxy"
        self.crop = self.pick(None, 5, 12)
        if self.crop:
            self.spec["crop"] = self.crop
            self.spec["symmetry"] = {"flip": "xy", "permute": "xy"}
            self.spec["epoch_size"] = 96
            self.spec |= self.pick(
                {}, {"periodic": "xy"}, {"focus": {"field": "x", "above": 990, "chance": 0.5}}
            )
        self.windows = FRAMES - self.window + 1
        if self.pick(True, False, False):
            self.spec["weights"] = self._random.integers(0, 4, 2 * ROWS * self.windows)
        self.options = {
            "train": self.pick(True, True, False),
            "shuffle": self.pick("global", "global", "shard", False),
            "mmap": self.pick(None, False),
            "threads": self.pick(1, 3),
            "prefetch": self.pick(0, 2, 5),
            "shard_id": self.pick(0, 1),
            "num_shards": self.pick(2, 3),
            "slab": self.pick(None, None, ("x", 0, 2), ("y", 2, 3)),
        }
        self.buffer_in_least_sizes = self.pick(None, 1, 1.7, 5)
        self.caching = self.pick(
            {},
            {"cache_size": 60_000},
            {"cache": "ram"},
            {"cache": "ram", "cache_size": 100_000},
            {"cache": folder / "cache"},
            {"cache": folder / "cache", "cache_size": 200_000},
        )

    def pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def _write_files(self, folder):
        stored_axes = self.pick(AXES, "ntxyc", "tncyx")
        kind = self.pick(
            "gzip", "gzip", "chunks", "plain", "scaleoffset", "fortran", "zstd", "blosc"
        )
        frames_per_file = self.pick([FRAMES], [2, 4])
        spec = {"fields": {"x": {"axes": stored_axes}}}
        for run, values in enumerate(self.values):
            for part, frames in enumerate(
                np.split(values, np.cumsum(frames_per_file)[:-1], axis=1)
            ):
                stored = np.ascontiguousarray(np.einsum(f"{AXES}->{stored_axes}", frames))
                suffix = self._write(folder / f"run{run}_part{part}", stored, kind)
        spec["files"] = str(folder / f"run{{run}}_part{{part}}{suffix}")
        if len(frames_per_file) > 1:
            spec["join"] = {"t": "part"}
        if suffix == ".h5":
            spec["fields"]["x"]["dataset"] = "v"
        return spec

    def _write(self, stem, values, kind):
        chunks = tuple(int(self._random.integers(-(-size // 4), size + 1)) for size in values.shape)
        if self.pick(True, False):  # as h5py cuts a short axis
            chunks = tuple(
                1 if size == 2 else n for size, n in zip(values.shape, chunks, strict=True)
            )
        if kind == "fortran":
            np.save(f"{stem}.npy", np.asfortranarray(values))
            return ".npy"
        if kind in ("zstd", "blosc"):
            zarr = pytest.importorskip("zarr")
            codec = {"zstd": zarr.codecs.ZstdCodec, "blosc": zarr.codecs.BloscCodec}[kind]()
            shards = self.pick(None, tuple(2 * length for length in chunks))
            zarr.create_array(
                f"{stem}.zarr", data=values, chunks=chunks, shards=shards, compressors=codec
            )
            return ".zarr"
        storage = {
            "gzip": {"chunks": chunks, "compression": "gzip", "shuffle": self.pick(True, False)},
            "chunks": {"chunks": chunks},
            "plain": {},
            "scaleoffset": {"chunks": chunks, "scaleoffset": 0},
        }
        write(f"{stem}.h5", {"v": values}, **storage[kind])
        return ".h5"

    def make_loader(self, framework, **options):
        def make(**more):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "About .* times the bytes")
                all_options = self.options | options | more
                return loader_class(framework)(self.spec, 4, outputs=["x", *DRAWS], **all_options)

        if not self.buffer_in_least_sizes:
            return make()
        with pytest.raises(SpecError, match="at least") as refusal:
            make(shuffle_buffer=1, train=True, shuffle=True)
        least = int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])
        return make(shuffle_buffer=int(least * self.buffer_in_least_sizes))

    def check(self, batch):
        """Compare a batch with the reference, and return its draws."""
        x, index, _, origins, symmetries = map(as_numpy, batch)
        for sample, number, origin, symmetry in zip(x, index, origins, symmetries, strict=True):
            trajectory, first_frame = divmod(number, self.windows)
            frames = self.values[divmod(trajectory, ROWS)][first_frame:][: self.window]
            size = [self.crop] * 2 if self.crop else SHAPE[-2:]
            expected = np.stack(
                [
                    reference.apply_symmetry(reference.cut(frame, origin, size), symmetry)
                    for frame in frames
                ]
            )
            if self.options["slab"]:
                axis, part, parts = self.options["slab"]
                expected = np.array_split(expected, parts, "tcxy".index(axis))[part]
            np.testing.assert_array_equal(sample, expected)
        return index.tolist(), origins.tolist(), symmetries.tolist()


@pytest.fixture(autouse=True)
def small_entries(monkeypatch):
    make_entries_small(monkeypatch)


def check_case(case, framework, **options):
    with case.make_loader(framework, **case.caching, **options) as loader:
        draws = [case.check(batch) for _ in range(2) for batch in loader]
    with case.make_loader("torch", cache=None, mmap=None, device="cpu") as uncached:
        assert draws == [case.check(batch) for _ in range(2) for batch in uncached]


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 120))]
)
def test_a_random_case(tmp_path, seed):
    check_case(Case(seed, tmp_path), "torch", device="cpu")


@pytest.mark.parametrize("seed", range(200, 203))
def test_a_random_case_in_each_framework_and_engine(tmp_path, seed, framework, engine):
    check_case(Case(seed, tmp_path), framework, **engine)


@pytest.mark.parametrize("seed", range(300, 303))
def test_a_mixture_of_random_cases(tmp_path, seed):
    cases = {}
    loaders = {}
    for number, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        cases[name] = Case([seed, number], tmp_path / name)
        loaders[name] = cases[name].make_loader(
            "torch", train=True, device="cpu", **cases[name].caching
        )
    with Mix(loaders, weights=[3, 1]) as mix:
        for name, batch in itertools.chain(mix, mix):
            cases[name].check(batch)
