"""Declares and checks the options that every loader takes.

`BaseLoader.__init__` tells users what each one means. Here pydantic runs the `_parse_*` functions,
and the message of a ValueError from one is shown after the option's name.
"""

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Protocol, SupportsIndex, TypeAlias, TypedDict

import pydantic

from dali_cosmo._catalog.fields.slab import Slab
from dali_cosmo._engines.registry import find_engine
from dali_cosmo._errors import short_repr
from dali_cosmo._graph.user_transform import TransformFunction
from dali_cosmo._loader.prefetch.mapping import MapFunction
from dali_cosmo._sampling.choice import Views
from dali_cosmo._sampling.plan import Shuffle
from dali_cosmo._spec import values
from dali_cosmo._spec.validation import KeyPath, Model

# The option `outputs`: names in lists that may nest, such as [["x", "mask"], "y"].
NestedNames: TypeAlias = Sequence["str | NestedNames"]

_MAX_THREADS = 1024
_CACHES_IN_RAM = ("auto", "ram")

_SIZE_PATTERN = (
    r"(?P<number>[0-9]+\.?[0-9]*(?:e\+?[0-9]{1,2})?) *"
    r"(?:(?P<prefix>[KMGT])(?P<binary>i?))?B?"
)
_POWER_OF_PREFIX = {"K": 1, "M": 2, "G": 3, "T": 4}

_ADVICE_ON_SAMPLERS = (
    "Leave it out: each rank finds its own shard. See `shuffle`, `shard_id`, and the spec's "
    "`select` and `weights`."
)
_ADVICE_ON_DATALOADER_OPTIONS = {
    "num_workers": "It reads with threads: leave it out to use every core, or pass `threads`.",
    "pin_memory": (
        "Leave it out: batches arrive on the GPU, through pinned memory. `device` chooses where."
    ),
    "drop_last": (
        "Leave it out: training always drops the last partial batch, and evaluation never does. "
        "`train` chooses between the two."
    ),
    "persistent_workers": "Leave it out: the threads live as long as the loader.",
    "prefetch_factor": "Pass `prefetch`, the number of batches to read ahead.",
    "sampler": _ADVICE_ON_SAMPLERS,
    "batch_sampler": _ADVICE_ON_SAMPLERS,
    "collate_fn": "Use `outputs` to get tuples, or `map_sample` to change values.",
    "generator": "Pass `seed`.",
    "worker_init_fn": "Pass `seed`.",
}


class _TorchDevice(Protocol):
    """A `torch.device`, described without importing PyTorch."""

    @property
    def type(self) -> str: ...


class _JaxDevice(Protocol):
    """A `jax.Device`, described without importing JAX."""

    @property
    def platform(self) -> str: ...


class Keywords(TypedDict, total=False):
    """The options as a user may write them, for type checkers. `Options` has the same names."""

    split: str
    train: bool | None
    seed: SupportsIndex
    outputs: NestedNames | None
    views: Views
    map_sample: MapFunction | None
    transform: TransformFunction | None
    shard_id: int | None
    num_shards: int | None
    slab: tuple[str, int, int] | None
    device: str | _TorchDevice | _JaxDevice | None
    engine: str | None
    threads: int | None
    prefetch: int
    shuffle: Shuffle | bool
    shuffle_buffer: int | float | str | None
    cache: str | os.PathLike[str] | None
    cache_size: int | float | str | None
    mmap: bool | None
    skip_errors: int


def flatten_names(names: NestedNames) -> list[str]:
    """List all the names in order, however deeply they are nested."""
    flat_names = []
    for item in names:
        if isinstance(item, str):
            flat_names.append(item)
        else:
            flat_names += flatten_names(item)
    return flat_names


def nest_values(names: NestedNames, values_by_name: Mapping[str, Any]) -> tuple[Any, ...]:
    """Arrange the values in tuples that nest as the names do."""
    items = []
    for item in names:
        if isinstance(item, str):
            items.append(values_by_name[item])
        else:
            items.append(nest_values(item, values_by_name))
    return tuple(items)


def _parse_outputs(value: object) -> NestedNames:
    """Accept one name, or nested lists of names in which none is repeated."""
    names = values.as_list(value)
    _require_name_or_list(names)
    flat_names = flatten_names(names)
    if len(set(flat_names)) < len(flat_names):
        repeated_name = max(flat_names, key=flat_names.count)
        raise ValueError(f"{repeated_name!r} stands twice. Keep one.")
    return list(names)


def _require_name_or_list(item: object) -> None:
    if not item or not isinstance(item, str | list):
        raise ValueError(f"{short_repr(item)} is neither a name nor a list of names. Give one.")
    if isinstance(item, list):
        for inner_item in item:
            _require_name_or_list(inner_item)


def _parse_views(value: object) -> object:
    if value != "all" and not (values.is_index(value) and value):
        raise ValueError(
            f"{short_repr(value)} is no number of views. Give one from 1 up, or 'all'."
        )
    return value


def _parse_device(value: Any) -> str:
    """Give "cpu", "gpu" or "gpu:N" for a text, or for PyTorch's or JAX's device."""
    if hasattr(value, "local_hardware_id"):  # JAX prints a number that counts all nodes' GPUs
        value = f"{value.platform}:{value.local_hardware_id}".replace("cpu:0", "cpu")
    name = str(value).lower().replace("cuda", "gpu")  # so a torch.device will do
    if not re.fullmatch(r"cpu|gpu(:[0-9]+)?", name):
        raise ValueError(f"{value!r} is not a device. Use 'cpu', 'gpu' or 'gpu:N'.")
    return name


def _parse_slab(value: Any) -> Slab:
    try:
        axis, number, parts = value
        slab = Slab(str(axis), operator.index(number), operator.index(parts))
    except (TypeError, ValueError):
        raise ValueError(
            f"{short_repr(value)} is not an axis, a part and the number of parts, such as ('x', 0, "
            "2)."
        ) from None
    if not 0 <= number < parts:
        raise ValueError(f"there is no part {number} of {parts}. They are counted from 0.")
    return slab


def _parse_engine(name: str) -> str:
    return find_engine(name).name  # which refuses an unknown one


def _parse_shuffle(value: object) -> object:
    if value is True:
        return "global"
    return value


def _parse_cache(name: str) -> str:
    """Accept "auto", "ram" or a folder. "RAM" is more likely a slip than a folder's name."""
    if name not in _CACHES_IN_RAM and name.lower() in _CACHES_IN_RAM:
        raise ValueError(
            f"{name!r} would be a folder. Write {name.lower()!r}, or './{name}' for the folder."
        )
    return values.require_possible_path(name)


def _parse_size(value: Any) -> int:
    """Give the bytes for a number, or for a text such as "50 GB" or "1.5GiB"."""
    match = re.fullmatch(_SIZE_PATTERN, str(value), re.IGNORECASE)
    if not match:
        raise ValueError(
            f"{short_repr(value)} is not a size. Give bytes, or a text such as '50 GB'."
        )
    unit_bytes = 1
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        unit_bytes = base ** _POWER_OF_PREFIX[match["prefix"].upper()]
    return int(float(match["number"]) * unit_bytes)


class Options(Model):
    """A loader's batch size and options, checked, and each in one standard form."""

    # The messages for keywords that users are likely to try, but that do not exist here.
    misplaced: ClassVar = {
        name: f"is an option of PyTorch's DataLoader, not of this loader. {advice}"
        for name, advice in _ADVICE_ON_DATALOADER_OPTIONS.items()
    }

    keys_that_take_none: ClassVar = ("cache",)

    batch_size: values.Count
    split: str = "train"
    train: pydantic.StrictBool | None = None
    seed: pydantic.StrictInt = 0
    outputs: Annotated[list[Any], pydantic.BeforeValidator(_parse_outputs)] | None = None
    views: Annotated[Views, pydantic.BeforeValidator(_parse_views)] = 1
    map_sample: MapFunction | None = None
    transform: TransformFunction | None = None
    shard_id: values.Index | None = None
    num_shards: values.Count | None = None
    slab: Annotated[Slab, pydantic.BeforeValidator(_parse_slab)] | None = None
    device: Annotated[str, pydantic.BeforeValidator(_parse_device)] | None = None
    engine: Annotated[str, pydantic.AfterValidator(_parse_engine)] | None = None
    threads: Annotated[values.Count, pydantic.Field(le=_MAX_THREADS)] | None = None
    prefetch: values.Index = 2
    shuffle: Annotated[Shuffle, pydantic.BeforeValidator(_parse_shuffle)] = "global"
    shuffle_buffer: Annotated[int, pydantic.BeforeValidator(_parse_size)] | None = None
    cache: Annotated[str, values.NotEmpty, pydantic.AfterValidator(_parse_cache)] | None = "auto"
    cache_size: Annotated[int, pydantic.BeforeValidator(_parse_size)] | None = None
    mmap: pydantic.StrictBool | None = None
    skip_errors: values.Index = 0

    def problems(self) -> Iterator[tuple[KeyPath, str]]:
        """Yield each option that conflicts with another, with the message for it."""
        if self.cache_size is not None and self.cache is None:
            yield ("cache_size",), "bounds a cache, but `cache` is None. Leave out one of the two."
        yield from self._view_problems()
        if self.map_sample and self.engine not in (None, "fused"):
            yield (
                ("engine",),
                f"{self.engine!r} normalises after the reading threads, on which `map_sample` "
                "runs. Leave `engine` out, or use `transform`.",
            )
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

    def _view_problems(self) -> Iterator[tuple[KeyPath, str]]:
        if self.views == "all":
            if self.is_training:
                cause = "'all' is for evaluation, but this loader trains."
                yield ("views",), f"{cause} Give a number of random views, or train=False."
        elif self.views > 1 and not self.is_training:
            cause = f"{self.views} random views are for training, but this loader evaluates."
            yield ("views",), f"{cause} Pass 'all' for every symmetry, or train=True."
        elif self.batch_size % self.views:
            cause = f"{self.batch_size} rows cannot hold {self.views} views of each sample."
            yield ("batch_size",), f"{cause} Give a multiple of `views`."

    @property
    def applies_symmetries(self) -> bool:
        return self.is_training or self.views == "all"

    @property
    def cache_folder(self) -> str | None:
        if self.cache in _CACHES_IN_RAM:
            return None
        return self.cache

    @property
    def is_training(self) -> bool:
        """Whether the loader shuffles and augments. By default, only the split "train" does."""
        if self.train is None:
            return self.split == "train"
        return self.train
