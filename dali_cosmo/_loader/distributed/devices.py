"""Chooses where a loader runs: its rank, its GPU and its number of threads."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from dali_cosmo._errors import SpecError
from dali_cosmo._graph import cuda
from dali_cosmo._loader.api.options import Options
from dali_cosmo._loader.distributed import node, ranks
from dali_cosmo._loader.distributed.ranks import Rank


class Gpus(NamedTuple):
    """The GPUs as a framework sees them."""

    # How many this process can see. For None, the CUDA driver is asked.
    visible: int | None = None
    # The numbers of those that the framework is set to use. For None, PyTorch is asked.
    usable: Sequence[int] | None = None


class Placement(NamedTuple):
    """Which shard a loader reads, for which device, and with how many threads."""

    rank: Rank
    gpu: int | None  # None for the CPU
    threads: int
    ranks_on_node: int

    @property
    def device(self) -> str:
        """The device's name, as the option `device` takes it."""
        if self.gpu is None:
            return "cpu"
        return f"gpu:{self.gpu}"


def choose_placement(options: Options, gpus: Gpus) -> Placement:
    """Take the shard, the device and the threads from the options, and detect any not given."""
    rank = ranks.detect(options.shard_id, options.num_shards)
    if options.device == "cpu":
        num_visible = 0
    elif gpus.visible is None:
        num_visible = cuda.gpu_count()
    else:
        num_visible = gpus.visible
    place_on_node = node.find_place(rank, num_visible)

    usable = gpus.usable
    if usable is None:
        usable = _gpus_usable_by_torch(place_on_node.local_id, num_visible)
    gpu = choose_gpu(options.device, place_on_node.local_id, num_visible, usable)
    threads = options.threads or node.default_threads(place_on_node)
    return Placement(rank, gpu, threads, place_on_node.local_size)


def choose_gpu(
    device: str | None, local_id: int, num_visible: int, usable: Sequence[int]
) -> int | None:
    """Return the number of the GPU for the option `device`, or None for the CPU.

    `usable` has the numbers of the GPUs that the framework is set to use. Unless `device` has a
    number, the ranks of a node take those in the order of their `local_id`. If there are none, a
    `device` of None gives the CPU, but "gpu" is an error.
    """
    if device == "cpu":
        return None
    if device is not None and device.startswith("gpu:"):
        number = device.removeprefix("gpu:")
        if int(number) >= num_visible:
            raise _missing_gpu_error(f"{device!r} asks for GPU {number}", num_visible)
        return int(number)

    if not usable:
        if device is None:
            return None
        raise _missing_gpu_error(f"{device!r} asks for GPU 0", 0)
    if len(usable) == 1:  # the launcher or the program has already chosen for this rank
        return usable[0]
    if local_id >= len(usable):
        raise _missing_gpu_error(f"local rank {local_id} needs GPU {local_id}", len(usable))
    return usable[local_id]


def _missing_gpu_error(request: str, num_gpus: int) -> SpecError:
    return SpecError(
        f"device: {request}, but {num_gpus} are visible. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or pass device='cpu'."
    )


def _gpus_usable_by_torch(local_id: int, num_visible: int) -> Sequence[int]:
    """Return only the GPU that `torch.cuda.set_device` has chosen, or else all of them."""
    all_gpus = range(num_visible)
    torch = sys.modules.get("torch")
    if num_visible <= 1 or not torch or not torch.cuda.is_initialized():
        return all_gpus
    current_gpu = int(torch.cuda.current_device())
    if current_gpu != 0:
        return [current_gpu]
    # GPU 0 is current by default too, so trust it only if it is in use and the rank's is not.
    is_gpu_of_rank_in_use = local_id < num_visible and cuda.has_context(local_id)
    if cuda.has_context(0) and not is_gpu_of_rank_in_use:
        return [0]
    return all_gpus
