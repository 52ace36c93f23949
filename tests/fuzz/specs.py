"""Mutates valid specs at random. Each must give a batch, or fail with one of our two errors.

Usage: python tests/fuzz/specs.py [SECONDS]
"""

import itertools
import random
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import numpy as np
import zarr
from astropy.io import fits

from dali_cosmo import DataError, Spec, SpecError
from dali_cosmo._loader.api.config import make_config
from dali_cosmo._loader.lifecycle.runner import Runner

IN_TIME = """
files: run*.h5
fields:
  past: {dataset: velocity, axes: ntxyc, vectors: [[0, 1, 2]], frames: [0, 4, 2], pad: [1, 1]}
  next:
    dataset: [{dataset: packed, axes: ntxy}, {dataset: stress, axes: ntxycc}]
    tensors: [[1, 2, 3, 4]]
    layout: cxy
    frames: 4
    unpack: true
    normalize: [{fill_nan: 1}, {clip: [0, 9]}]
  walls: {dataset: mask, axes: xy, dtype: uint8}
labels:
  times: {dataset: time, axes: t, frames: [0, 5]}
region: {t: [1, 8]}
crop: {x: 3, y: 3}
symmetry: {flip: xy, permute: xy}
splits:
  val: {fraction: 0.3}
"""
IN_MANY_FILES = """
files: low_{sim}.npy
fields:
  low: {axes: ncxy, pseudovectors: [[0, 1, 2]], channels: [2, 1, 0], pad: {x: 1, y: 1}}
  high: {file: "{dir}/high_{sim}.npy", axes: nxy, resolution: 2, normalize: [log10]}
labels:
  cosmology: {file: params.txt, row: "{sim}", columns: [0, 1]}
  kind: {file: kinds.csv, columns: name, classes: [cold, warm], repeat: 2}
  sim: {capture: sim}
crop: 3
periodic: xy
tiles: cover
symmetry: {flip: xy, permute: xy}
splits:
  val: {fraction: 0.3, by: cosmology, region: {x: [0, 4]}}
"""
IN_SNAPSHOTS = """
files: snap_{run}_{step}_{part}.h5
join: {t: step, x: part}
fields:
  now: {dataset: rho, axes: xy, frames: [0, 2], pad: 1}
  start: {dataset: rho, axes: xy}
labels:
  step: {capture: step, frames: 1}
  run: {capture: run}
frame_steps: [1, 2]
crop: 3
periodic: y
focus: {field: now, above: 0.5, chance: 0.5}
weights: {balance: run}
splits:
  train: {weights: step}
  val: {weights: [1, 2, 0], region: {x: [1, -1]}}
"""
IN_OTHER_FORMATS = """
files: boxes.zarr
storage: {region: north-1, anonymous: true}
fields:
  rho: {dataset: rho, axes: nxy}
  bare:
    file: bare.bin
    raw: {dtype: "<f4", shape: [4, 4, -1], order: F, offset: 4, trailer: 4}
    axes: xyn
labels:
  mass: {attribute: rho/mass}
crop: 3
splits:
  val: {fraction: 0.5}
"""
IN_AN_ARCHIVE = """
files: suite.npz
fields:
  kappa: {dataset: kappa, axes: nnxy, normalize: [{shift: 1}, symlog]}
  mask: {file: mask.fits, dataset: 0, axes: yx}
  planes: {file: bare.bin, raw: {dtype: f4, shape: [4, 4], gap: 40, trailer: 80}, axes: xy}
labels:
  params: {dataset: params, axes: nc, normalize: [{only: [1], steps: [log10]}]}
  om: {dataset: params, columns: 0}
select: {exclude: [1]}
splits:
  val: {where: {om: [1, 3]}}
  test: {fraction: 0.3}
"""
IN_DATED_FILES = """
files: day_{date}.npy
join: {t: date}
fields:
  x: {axes: xy, frames: [0, 2]}
region: {t: [2019-01-02, "2019-01-06T12:00"]}
splits:
  train: {}
  val: {region: {t: [2019-01-07, null]}}
"""
FIRST_RELEASE = (Path(__file__).parents[1] / "stored/spec-1.yaml").read_text()
VALID_SPECS = [
    FIRST_RELEASE,
    IN_TIME,
    IN_MANY_FILES,
    IN_SNAPSHOTS,
    IN_OTHER_FORMATS,
    IN_AN_ARCHIVE,
    IN_DATED_FILES,
]

WORD = r"[\w.*]+"
# What a mutation may put into a spec.
INSERTIONS = [
    *re.findall(WORD, "".join(VALID_SPECS)),
    *"[]{}:,-#&*!|>'\"%@`?\t\n\0\ufeff",
    *["null", "~", "true", ".inf", "-.inf", ".nan", "-1", "0", "1e400", "9" * 30, "9" * 5000, "1_"],
    *["&a ", "*a", "<<: ", "!!binary ", "!!set ", "!!timestamp "],
    *["[]", "{}", "''", "{a}", "é", "/"],
    *["match", "capture", "attribute", "classes", "rows", "first", "by", "file", "int64", "xyzc"],
]
CHANCE_TO_AIM_AT_A_WORD = 0.8
CHANCE_TO_DROP_A_LINE = 0.04
DEFAULT_SECONDS = 60


def mutate(text, rng):
    """Insert or replace up to three words, and drop a few lines."""
    pieces = re.split(f"({WORD})", text)  # the words are at the odd positions
    for _ in range(rng.randint(1, 3)):
        position = rng.randrange(len(pieces))
        if position % 2 == 0 and rng.random() < CHANCE_TO_AIM_AT_A_WORD:
            position += 1
        pieces_replaced = rng.choice([0, 1, 1, 1, 1, 3])
        pieces[position : position + pieces_replaced] = [rng.choice(INSERTIONS)]
    lines = "".join(pieces).split("\n")
    return "\n".join(line for line in lines if rng.random() > CHANCE_TO_DROP_A_LINE)


def write_data(folder):
    """Write the files that the valid specs name."""
    # FIRST_RELEASE
    with h5py.File(folder / "rec0.h5", "w") as file:
        file["cube"] = np.ones((13, 4, 4, 4))
        file["number"] = np.arange(13.0)

    # IN_TIME
    with h5py.File(folder / "run0.h5", "w") as file:
        file["velocity"] = np.ones((4, 8, 4, 4, 3))
        file["stress"] = np.ones((4, 8, 4, 4, 2, 2))
        file["mask"] = np.ones((4, 4), "u1")
        file["time"] = np.arange(8.0)
        file["packed"] = np.ones((4, 8, 4, 4), "i2")
        file["packed"].attrs["scale_factor"] = 0.5

    # IN_MANY_FILES
    for sim in range(4):
        np.save(folder / f"low_{sim}.npy", np.ones((4, 3, 4, 4)))
        np.save(folder / f"high_{sim}.npy", np.ones((4, 8, 8)))
    np.savetxt(folder / "params.txt", np.arange(12).reshape(4, 3) / 7)
    (folder / "kinds.csv").write_text("name,mass\ncold,1\nwarm,2\n")

    # IN_SNAPSHOTS
    for run, step, part in itertools.product(range(2), range(4), range(2)):
        with h5py.File(folder / f"snap_{run}_{step}_{part}.h5", "w") as file:
            file["rho"] = np.eye(3 + run, 4 + 3 * run)

    # IN_OTHER_FORMATS
    zarr.create_array(
        folder / "boxes.zarr",
        name="rho",
        data=np.ones((4, 4, 4)),
        chunks=(1, 2, 4),
        shards=(2, 4, 4),
        attributes={"mass": 2},
    )
    np.ones(66, "f4").tofile(folder / "bare.bin")

    # IN_AN_ARCHIVE
    params = np.arange(1.0, 13).reshape(6, 2)
    np.savez_compressed(folder / "suite.npz", kappa=np.ones((6, 3, 4, 4)), params=params)
    fits.writeto(folder / "mask.fits", np.ones((4, 4), "u2"))

    # IN_DATED_FILES
    for day in range(1, 10):
        np.save(folder / f"day_2019-01-0{day}.npy", np.ones((4, 4)))


def load_save_and_read_a_batch(path, **options):
    spec = Spec.load(path)
    saved_path = path.with_name("saved.yaml")
    spec.save(saved_path)
    assert Spec.load(saved_path) == spec
    runner = Runner(make_config(spec, 2, {"device": "cpu", "threads": 1, **options}))
    try:
        next(runner.batches())
    finally:
        runner.close()


def main(seconds):
    warnings.simplefilter("ignore")
    rng = random.Random()
    counts = {"worked": 0, "refused": 0}
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        path = Path(folder, "spec.yaml")
        for text in VALID_SPECS:  # if one were refused, its mutations would test little
            path.write_text(text)
            load_save_and_read_a_batch(path)

        while time.monotonic() < deadline:
            text = mutate(rng.choice(VALID_SPECS), rng)
            path.write_text(text)
            engine = rng.choice(["dali", "fused"])
            split = rng.choice(["train", "val"])
            try:
                load_save_and_read_a_batch(path, engine=engine, split=split)
                counts["worked"] += 1
            except (SpecError, DataError):
                counts["refused"] += 1
            except BaseException:
                print(text[:3000])
                raise
    print(counts)


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_SECONDS)
