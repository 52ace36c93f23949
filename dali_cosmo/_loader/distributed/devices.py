"""Where a loader sits: its rank, its GPU and its share of the cores."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._errors import SpecError
from dali_cosmo._graph import cuda
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._loader.distributed.ranks import Rank


class Gpus(NamedTuple):
    """As a framework sees them. What it does not say is asked of the driver and of PyTorch."""

    visible: int | None = None
    usable: Sequence[int] | None = None


class Placement(NamedTuple):
    rank: Rank
    gpu: int | None
    threads: int

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"gpu:{self.gpu}"


def placement_for(options: Options, gpus: Gpus) -> Placement:
    rank, (visible, usable) = ranks.detect(options.shard_id, options.num_shards), gpus
    if options.device == "cpu" or visible is None:
        visible = 0 if options.device == "cpu" else cuda.gpu_count()
    place = node.place_of(rank, visible)
    usable = _left_by_torch(place.local_id, visible) if usable is None else usable
    gpu = choose_gpu(options.device, place.local_id, visible, usable)
    return Placement(rank, gpu, options.threads or node.default_threads(place))


def choose_gpu(
    device: str | None, local_id: int, visible: int, usable: Sequence[int]
) -> int | None:
    """The GPU's number, or None for the CPU. `usable` are the GPUs that the framework allows."""
    if device == "cpu" or (device is None and not usable):
        return None
    if number := (device or "").partition(":")[2]:
        if int(number) < visible:
            return int(number)
        asked = f"{device!r} asks for GPU {number}"
    elif len(usable) == 1:
        return usable[0]
    elif local_id < len(usable):
        return usable[local_id]
    else:
        asked = (
            f"local rank {local_id} needs GPU {local_id}"
            if usable
            else f"{device!r} asks for GPU 0"
        )
        visible = len(usable)
    raise SpecError(
        f"device: {asked}, but {visible} are visible. Check the driver and CUDA_VISIBLE_DEVICES, "
        "or pass device='cpu'."
    )


def _left_by_torch(local_id: int, visible: int) -> Sequence[int]:
    """The GPU that `torch.cuda.set_device` chose, or else all."""
    torch = sys.modules.get("torch")
    if visible > 1 and torch and torch.cuda.is_initialized():
        current = int(torch.cuda.current_device())
        # GPU 0 is current by default too, so trust it only if it is in use and the rank's is not.
        is_own_used = local_id < visible and cuda.has_context(local_id)
        if current or (cuda.has_context(0) and not is_own_used):
            return [current]
    return range(visible)
