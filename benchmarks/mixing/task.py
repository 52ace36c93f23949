"""What the models' tasks share."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.once.data import write_once

BATCH_SIZE = 32
LOADER_OPTIONS: dict[str, Any] = {"device": "cpu", "threads": 1}

Order = dict[str, Any]  # the loader's options that decide it

_PIPELINES = Path(__file__).parents[2] / "pipelines"


class Score(NamedTuple):
    """How a trained model does on held-out samples."""

    loss: float
    loss_of_guessing: float  # without looking at the samples
    accuracy: float | None = None  # of a classifier


@dataclasses.dataclass(frozen=True)
class Task:
    """A pipeline's model, and the data that it learns from."""

    title: str
    pipeline: str  # its folder's name
    sample_bytes: int  # in the stored type, in which a buffer holds it
    samples_per_chunk: int  # divides every dataset's samples, so that `index` tells the block
    write: Callable[[Path], None]  # fills the folder that the pipeline's spec calls `data`
    train: Callable[[Path, Order, int], Score]  # from the spec, the order and a seed

    def prepare(self, folder: Path) -> Path:
        """Write the data unless it is there, and give the pipeline's spec beside it."""
        write_once(folder / "data", self.write)
        return Path(shutil.copy(_PIPELINES / self.pipeline / "spec.yaml", folder))
