"""The options that every loader takes."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

import pydantic

from dali_cosmo._errors import SpecError
from dali_cosmo._graph import cuda
from dali_cosmo._loader.ranks import Rank
from dali_cosmo._plan.plan import Shuffle
from dali_cosmo._spec import values
from dali_cosmo._spec.validation import Model


class Keywords(TypedDict, total=False):
    """`Options`, for type checkers."""

    split: str
    train: bool | None
    seed: int
    outputs: Sequence[str] | None
    shard_id: int | None
    num_shards: int | None
    device: str | None
    engine: Literal["dali", "fused"] | None
    threads: int | None
    prefetch: int
    shuffle: Shuffle
    cache: str | os.PathLike[str] | None
    mmap: bool | None
    skip_errors: int


def _device(value: object) -> str:
    name = str(value).lower().replace("cuda", "gpu")  # so a torch.device will do
    if not re.fullmatch(r"cpu|gpu(:[0-9]+)?", name):
        raise ValueError(f"{value!r} is not a device. Use 'cpu', 'gpu' or 'gpu:N'.")
    return name


def _cache(name: str) -> str:
    if name.lower() == "ram" != name:
        raise ValueError(f"{name!r} would be a folder. Write 'ram', or './{name}' for the folder.")
    return name


class Options(Model):
    batch_size: values.Count
    split: str = "train"
    train: pydantic.StrictBool | None = None
    seed: pydantic.StrictInt = 0
    outputs: Annotated[list[str], values.NotEmpty, values.Listed, values.Distinct] | None = None
    shard_id: values.Index | None = None
    num_shards: values.Count | None = None
    device: Annotated[str, pydantic.BeforeValidator(_device)] | None = None
    engine: Literal["dali", "fused"] | None = None
    threads: Annotated[values.Count, pydantic.Field(le=1024)] | None = None
    prefetch: values.Index = 2
    shuffle: Annotated[
        Shuffle, pydantic.BeforeValidator(lambda value: "global" if value is True else value)
    ] = "global"
    cache: Annotated[str, values.NotEmpty, pydantic.AfterValidator(_cache)] | None = None
    mmap: pydantic.StrictBool | None = None
    skip_errors: values.Index = 0

    @property
    def is_training(self) -> bool:
        return self.split == "train" if self.train is None else self.train


def choose_gpu(device: str | None, rank: Rank, visible: int | None = None) -> int | None:
    """The GPU's number, or None for the CPU."""
    if device == "cpu":
        return None
    visible = cuda.gpu_count() if visible is None else visible
    if device is None and not visible:
        return None
    number = (device or "").partition(":")[2]
    gpu = int(number) if number else (rank.local_id or 0) if visible > 1 else 0
    if gpu >= visible:
        asked = f"{device!r} asks for" if number or not visible else f"local rank {gpu} needs"
        raise SpecError(
            f"device: {asked} GPU {gpu}, but {visible} are visible. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or pass device='cpu'."
        )
    return gpu
