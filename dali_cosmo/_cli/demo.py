"""`demo`: writes small shards, streams them through DALI, and checks them against h5py."""

import contextlib
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._cli.terminal import say, track
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._loader.api.samples import Samples
from dali_cosmo._pipeline import pipeline

_SHARDS, _SIDE, _CROP, _BATCH_SIZE, _EPOCHS = (24, 16, 24), 48, 32, 8, 25
_SPEC = f"""\
files: shard*.h5
fields:
  x: {{dataset: counts, axes: nxyzc, layout: cxyz, normalize: [log1p]}}
labels:
  y: {{dataset: slope}}
crop: {_CROP}
symmetry: {{flip: xyz, permute: xyz}}
"""


def run(folder: Path | None) -> None:
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            _stream(_write(Path(scratch)))
        say("Next, on your own files: dali-cosmo inspect FOLDER --spec")
        return
    if folder.is_dir() and any(folder.iterdir()):
        raise SpecError(f"{folder} is not empty. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    _stream(_write(folder))
    say(f"Next: dali-cosmo preview {folder / 'spec.yaml'} -o preview.png")


def _write(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for number, length in enumerate(track(_SHARDS, "Writing shards", len(_SHARDS))):
        slopes = random.uniform(1, 2, length)
        with h5py.File(folder / f"shard{number}.h5", "w") as file:
            file["slope"], file["counts"] = slopes, [_counts(slope, random) for slope in slopes]
    (folder / "spec.yaml").write_text(_SPEC)
    say(f"Wrote {sum(_SHARDS)} samples in {len(_SHARDS)} shards, and this spec:")
    print(f"\n{_SPEC}")
    return folder / "spec.yaml"


def _counts(slope: float, random: np.random.Generator) -> Array:
    """Particle counts in a log-normal field, at two contrasts as two channels."""
    waves = np.meshgrid(*[np.fft.fftfreq(_SIDE)] * 3)
    modes = np.fft.fftn(random.standard_normal((_SIDE,) * 3))
    field = np.fft.ifftn(modes / (np.linalg.norm(waves, axis=0) + 1 / _SIDE) ** slope).real
    field = (field - field.mean()) / field.std()
    return np.asarray(random.poisson(8 * np.exp(field[..., None] * [1, 0.5])), np.uint16)


def _stream(spec: Path) -> None:
    samples = Samples(spec)
    outputs = ["x", "index", "origin", "symmetry"]
    pipe = pipeline(spec, _BATCH_SIZE, outputs=outputs, num_shards=1, engine="dali")
    batch = [np.array(output.as_cpu().as_array()) for output in pipe.run()]
    for cube, index, origin, matrix in zip(*batch, strict=True):
        if not np.allclose(cube, _by_hand(samples, index, origin, matrix), rtol=1e-5):
            raise DataError(f"{samples.locate(index)} came through DALI changed. Please report it.")
    say(f"A batch: x is {batch[0].shape} {batch[0].dtype}, and equal to h5py and NumPy's result.")
    streamed, started = 0, time.perf_counter()
    for _ in track(range(_EPOCHS), "Streaming", _EPOCHS):
        with contextlib.suppress(StopIteration):
            while True:
                streamed += len(pipe.run()[0])
        pipe.reset()
    rate = streamed / (time.perf_counter() - started)
    device = "the CPU" if pipe.device_id is None else f"GPU {pipe.device_id}"
    say(f"Streamed {_EPOCHS} epochs through DALI on {device}, at {rate:,.0f} samples/s.")


def _by_hand(samples: Samples, index: int, origin: Array, matrix: Array) -> Array:
    where = samples.locate(index)
    with h5py.File(where.file) as file:
        crop = file[where.dataset][(where.row, *(slice(at, at + _CROP) for at in origin))]
    turned = crop.transpose(3, *abs(matrix).argmax(1))
    return np.asarray(np.log1p(np.flip(turned, tuple(1 + np.flatnonzero(matrix.sum(1) < 0)))))
