"""Mutates specs for some seconds. Each must work, or fail with one of our two errors."""

import random
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import numpy as np

from dali_cosmo import DataError, Spec, SpecError
from dali_cosmo._loader.assembly import Assembly
from dali_cosmo._plan.plan import Cursor

SEED = (Path(__file__).parents[1] / "stored/spec-1.yaml").read_text()
WORDS = [
    *re.findall(r"[\w.*]+", SEED),
    *"[]{}:,-#&*!|>'\"%@`?\t\n\0\ufeff",
    *["null", "~", "true", ".inf", "-.inf", ".nan", "-1", "0", "1e400", "9" * 30, "9" * 5000, "1_"],
    *[
        "&a ",
        "*a",
        "<<: ",
        "!!binary ",
        "!!set ",
        "!!timestamp ",
        "[]",
        "{}",
        "''",
        "{a}",
        "é",
        "/",
    ],
    *["match", "capture", "attribute", "classes", "rows", "first", "by", "file", "int64", "xyzc"],
]


def mutated(text, dice):
    parts = re.split(r"([\w.*]+)", text)
    for _ in range(dice.randint(1, 3)):
        at = dice.randrange(len(parts)) | (dice.random() < 0.8)
        parts[at : at + dice.choice([0, 1, 1, 1, 1, 3])] = [dice.choice(WORDS)]
    lines = "".join(parts).split("\n")
    return "\n".join(line for line in lines if dice.random() > 0.04)


def attempt(path):
    spec = Spec.load(path)
    spec.save(path.with_name("saved.yaml"))
    assert Spec.load(path.with_name("saved.yaml")) == spec
    assembly = Assembly(spec, 2, {"engine": "dali", "device": "cpu", "threads": 1})
    try:
        assembly.stream(assembly.plan.cursors(Cursor(0, 0))).next()
    finally:
        assembly.close()


def main(seconds):
    warnings.simplefilter("ignore")
    dice, counts, end = random.Random(), {"worked": 0, "refused": 0}, time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{folder}/rec0.h5", "w") as file:
            file["cube"], file["number"] = np.ones((13, 4, 4, 4)), np.arange(13.0)
        path = Path(folder, "spec.yaml")
        while time.monotonic() < end:
            path.write_text(text := mutated(SEED, dice))
            try:
                attempt(path)
                counts["worked"] += 1
            except (SpecError, DataError):
                counts["refused"] += 1
            except BaseException:
                print(text[:3000])
                raise
    print(counts)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 60)
