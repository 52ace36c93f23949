"""The options that every loader takes."""

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Protocol, SupportsIndex, TypeAlias, TypedDict

import pydantic

from dali_cosmo._catalog.fields.slab import Slab
from dali_cosmo._engines.engines import engine_called
from dali_cosmo._errors import brief
from dali_cosmo._graph.users_transform import Function
from dali_cosmo._sampling.plan import Shuffle
from dali_cosmo._spec import values
from dali_cosmo._spec.validation import Keys, Model

Names: TypeAlias = Sequence["str | Names"]

_OF_A_DATALOADER = {
    "num_workers": "It reads with threads: leave it out to use every core, or pass `threads`.",
    "pin_memory": "Leave it out: batches arrive on the GPU, through pinned memory. `device` "
    "chooses where.",
    "drop_last": "Leave it out: training always drops the last partial batch, and evaluation "
    "never does. `train` chooses between the two.",
    "persistent_workers": "Leave it out: the threads live as long as the loader.",
    "prefetch_factor": "Pass `prefetch`, the number of batches to read ahead.",
    "sampler batch_sampler": "Leave it out: each rank finds its own shard. See `shuffle`, "
    "`shard_id`, and the spec's `select` and `weights`.",
    "collate_fn": "Use `outputs` to get tuples, or `transform` to change values.",
    "generator worker_init_fn": "Pass `seed`.",
}


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class _JaxDevice(Protocol):
    @property
    def platform(self) -> str: ...


class Keywords(TypedDict, total=False):
    """`Options`, for type checkers."""

    split: str
    train: bool | None
    seed: SupportsIndex
    outputs: Names | None
    transform: Function | None
    shard_id: int | None
    num_shards: int | None
    slab: tuple[str, int, int] | None
    device: str | _TorchDevice | _JaxDevice | None
    engine: str | None
    threads: int | None
    prefetch: int
    shuffle: Shuffle | bool
    cache: str | os.PathLike[str] | None
    cache_size: int | float | str | None
    mmap: bool | None
    skip_errors: int


def flattened(names: Names) -> list[str]:
    return [
        each for name in names for each in ([name] if isinstance(name, str) else flattened(name))
    ]


def nested(names: Names, values: Mapping[str, Any]) -> tuple[Any, ...]:
    """The values, in tuples that nest as the names do."""
    return tuple(values[name] if isinstance(name, str) else nested(name, values) for name in names)


def _outputs(value: object) -> Names:
    def check(part: object) -> None:
        if not part or not isinstance(part, str | list):
            raise ValueError(f"{brief(part)} is neither a name nor a list of names. Give one.")
        for inner in part if isinstance(part, list) else ():
            check(inner)

    check(names := values.listed(value))
    if len(set(flat := flattened(names))) < len(flat):
        raise ValueError(f"{max(flat, key=flat.count)!r} stands twice. Keep one.")
    return list(names)


def _device(value: Any) -> str:
    if hasattr(value, "local_hardware_id"):  # JAX prints a number that counts all nodes' GPUs
        value = f"{value.platform}:{value.local_hardware_id}".replace("cpu:0", "cpu")
    name = str(value).lower().replace("cuda", "gpu")  # so a torch.device will do
    if not re.fullmatch(r"cpu|gpu(:[0-9]+)?", name):
        raise ValueError(f"{value!r} is not a device. Use 'cpu', 'gpu' or 'gpu:N'.")
    return name


def _slab(value: Any) -> Slab:
    try:
        axis, number, parts = value
        slab = Slab(str(axis), operator.index(number), operator.index(parts))
    except (TypeError, ValueError):
        raise ValueError(
            f"{brief(value)} is not an axis, a part and the number of parts, such as ('x', 0, 2)."
        ) from None
    if not 0 <= number < parts:
        raise ValueError(f"there is no part {number} of {parts}. They are counted from 0.")
    return slab


def _cache(name: str) -> str:
    if name.lower() == "ram" != name:
        raise ValueError(f"{name!r} would be a folder. Write 'ram', or './{name}' for the folder.")
    return values.possible_path(name)


def _size(value: Any) -> int:
    found = re.fullmatch(
        r"([0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?) *(?:([KMGT])(i?))?B?", str(value), re.I
    )
    if not found:
        raise ValueError(f"{brief(value)} is not a size. Give bytes, or a text such as '50 GB'.")
    power = " KMGT".index((found[2] or " ").upper())
    return int(float(found[1]) * int((1024 if found[3] else 1000) ** power))


class Options(Model):
    misplaced: ClassVar = {
        name: f"is an option of PyTorch's DataLoader, not of this loader. {instead}"
        for names, instead in _OF_A_DATALOADER.items()
        for name in names.split()
    }

    batch_size: values.Count
    split: str = "train"
    train: pydantic.StrictBool | None = None
    seed: pydantic.StrictInt = 0
    outputs: Annotated[list[Any], pydantic.BeforeValidator(_outputs)] | None = None
    transform: Function | None = None
    shard_id: values.Index | None = None
    num_shards: values.Count | None = None
    slab: Annotated[Slab, pydantic.BeforeValidator(_slab)] | None = None
    device: Annotated[str, pydantic.BeforeValidator(_device)] | None = None
    engine: Annotated[str, pydantic.AfterValidator(lambda n: engine_called(n).name)] | None = None
    threads: Annotated[values.Count, pydantic.Field(le=1024)] | None = None
    prefetch: values.Index = 2
    shuffle: Annotated[
        Shuffle, pydantic.BeforeValidator(lambda value: "global" if value is True else value)
    ] = "global"
    cache: Annotated[str, values.NotEmpty, pydantic.AfterValidator(_cache)] | None = None
    cache_size: Annotated[int, pydantic.BeforeValidator(_size)] | None = None
    mmap: pydantic.StrictBool | None = None
    skip_errors: values.Index = 0

    def problems(self) -> Iterator[tuple[Keys, str]]:
        if self.cache_size is not None and self.cache in (None, "ram"):
            yield ("cache_size",), "bounds a cache folder. Name one as `cache`."
        if self.slab and self.num_shards is None:
            yield (
                ("slab",),
                f"the {self.slab.parts} ranks that split a sample share a shard, which no launcher "
                "knows. Pass shard_id and num_shards too.",
            )
        if self.slab and self.skip_errors:
            yield (
                ("skip_errors",),
                "a rank that replaced its slab of a sample could not tell the others, and the "
                "parts would not match. Leave it out.",
            )

    @property
    def is_training(self) -> bool:
        return self.split == "train" if self.train is None else self.train
