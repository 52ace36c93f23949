"""`dali-cosmo demo`: writes small shards, streams them through DALI, and checks one batch."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._cli.terminal import say, track
from dali_cosmo._errors import DataError, SpecError
from dali_cosmo._loader.api.samples import Samples
from dali_cosmo._pipeline import pipeline

_SHARD_LENGTHS = (24, 16, 24)
_CUBE_SIDE = 48
_CROP = 32
_BATCH_SIZE = 8
_EPOCHS = 25
_COUNT_AT_MEAN_DENSITY = 8
_CHANNEL_CONTRASTS = (1, 0.5)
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
    """Run the demo in a new or empty folder, or else in a temporary one."""
    if folder is None:
        with tempfile.TemporaryDirectory() as temporary_folder:
            _run_in(Path(temporary_folder))
        say("Next, on your own files: dali-cosmo inspect FOLDER --spec")
        return
    if folder.is_dir() and any(folder.iterdir()):
        raise SpecError(f"{folder} is not empty. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    _run_in(folder)
    say(f"Next: dali-cosmo preview {folder / 'spec.yaml'} -o preview.png")


def _run_in(folder: Path) -> None:
    _write_shards(folder)
    spec_path = folder / "spec.yaml"
    spec_path.write_text(_SPEC)
    say(f"Wrote {sum(_SHARD_LENGTHS)} samples in {len(_SHARD_LENGTHS)} shards, and this spec:")
    print(f"\n{_SPEC}")

    outputs = ["x", "index", "origin", "symmetry"]
    dali_pipeline = pipeline(spec_path, _BATCH_SIZE, outputs=outputs, num_shards=1, engine="dali")
    _verify_batch(dali_pipeline, Samples(spec_path))
    _time_epochs(dali_pipeline)


def _write_shards(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number, length in enumerate(track(_SHARD_LENGTHS, "Writing shards", len(_SHARD_LENGTHS))):
        slopes = random.uniform(1, 2, length)
        with h5py.File(folder / f"shard{number}.h5", "w") as file:
            file["slope"] = slopes
            file["counts"] = [_simulate_counts(slope, random) for slope in slopes]


def _simulate_counts(slope: float, random: np.random.Generator) -> Array:
    """Draw particle counts from a log-normal density with a power-law spectrum.

    The result has the axes (x, y, z, c). Its channels have the same density at two contrasts.
    """
    frequencies = np.fft.fftfreq(_CUBE_SIDE)
    wavenumbers = np.linalg.norm(np.meshgrid(frequencies, frequencies, frequencies), axis=0)
    white_modes = np.fft.fftn(random.standard_normal((_CUBE_SIDE,) * 3))
    gaussian = np.fft.ifftn(white_modes / (wavenumbers + 1 / _CUBE_SIDE) ** slope).real
    gaussian = (gaussian - gaussian.mean()) / gaussian.std()
    expected_counts = _COUNT_AT_MEAN_DENSITY * np.exp(gaussian[..., None] * _CHANNEL_CONTRASTS)
    return np.asarray(random.poisson(expected_counts), np.uint16)


def _verify_batch(dali_pipeline: Any, samples: Samples) -> None:
    """Compare the pipeline's next batch with the same samples as h5py and NumPy make them."""
    cubes, indices, origins, matrices = [
        np.array(output.as_cpu().as_array()) for output in dali_pipeline.run()
    ]
    for cube, index, origin, matrix in zip(cubes, indices, origins, matrices, strict=True):
        expected = _make_sample_with_h5py(samples, index, origin, matrix)
        if not np.allclose(cube, expected, rtol=1e-5):
            raise DataError(f"{samples.locate(index)} came through DALI changed. Please report it.")
    say(f"A batch: x is {cubes.shape} {cubes.dtype}, and equal to h5py and NumPy's result.")


def _make_sample_with_h5py(samples: Samples, index: int, origin: Array, matrix: Array) -> Array:
    """Read a crop, apply the symmetry, and normalise it, as the demo's spec asks.

    Row i of the symmetry's matrix has a 1 or -1 at the stored axis that becomes axis i.
    """
    location = samples.locate(index)
    crop_slices = [slice(start, start + _CROP) for start in origin]
    with h5py.File(location.file) as file:
        crop = file[location.dataset][(location.row, *crop_slices)]
    channel_axis = 3
    stored_axes = abs(matrix).argmax(axis=1)
    permuted = crop.transpose(channel_axis, *stored_axes)
    flipped_axes = 1 + np.flatnonzero(matrix.sum(axis=1) < 0)
    return np.asarray(np.log1p(np.flip(permuted, tuple(flipped_axes))))


def _time_epochs(dali_pipeline: Any) -> None:
    sample_count = 0
    start = time.perf_counter()
    for _ in track(range(_EPOCHS), "Streaming", _EPOCHS):
        with contextlib.suppress(StopIteration):  # DALI's sign of an epoch's end
            while True:
                sample_count += len(dali_pipeline.run()[0])
        dali_pipeline.reset()
    rate = sample_count / (time.perf_counter() - start)
    device = "the CPU" if dali_pipeline.device_id is None else f"GPU {dali_pipeline.device_id}"
    say(f"Streamed {_EPOCHS} epochs through DALI on {device}, at {rate:,.0f} samples/s.")
