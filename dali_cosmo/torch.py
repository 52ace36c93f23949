"""The PyTorch loader."""

import functools
from collections.abc import Sequence

from dali_cosmo._loader.api.config import Framework
from dali_cosmo._loader.distributed.devices import Gpus
from dali_cosmo._loader.lifecycle.runner import Runner
from dali_cosmo._loader.prefetch.iterator import BatchAt
from dali_cosmo._loader.prefetch.through_dali import ThroughDali

try:
    import torch
    from torch.utils.dlpack import from_dlpack
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "dali_cosmo.torch needs PyTorch. Install it with: pip install torch", name=error.name
    ) from error

from dali_cosmo._arrays import Array
from dali_cosmo._loader.api.base_loader import BaseLoader
from dali_cosmo._loader.api.config import default_outputs_of_dict
from dali_cosmo._spec.spec import Spec
from dali_cosmo._torch_streams import get_borrower

__all__ = ["Loader"]


class Loader(BaseLoader):  # which has the constructor, and the loop in `__iter__`
    """Yields this rank's batches as dicts of tensors, or as tuples if `outputs` is given.

    Each `for` loop over it is the next epoch. It takes the place of a DataLoader.
    """

    batch_sampler = None  # Lightning reads this from any loader that has a `sampler`

    @property
    def sampler(self) -> "Loader":
        """For trainers that call `loader.sampler.set_epoch`, as Lightning does."""
        return self

    def _describe_framework(self, spec: Spec) -> Framework:
        num_gpus = 0
        if torch.version.cuda:
            # PyTorch counts through NVML, which leaves CUDA unstarted, so the program may fork.
            num_gpus = torch.cuda.device_count()
        default_outputs = default_outputs_of_dict(spec, self._arguments.options)
        return Framework(default_outputs=default_outputs, gpus=Gpus(visible=num_gpus))

    def _connect(self, runner: Runner) -> BatchAt:
        """Choose how batches become tensors. None of the three ways copies them."""
        gpu = runner.graph.gpu
        if gpu is not None:
            to_tensor = functools.partial(torch.as_tensor, device=torch.device("cuda", gpu))
            borrower_later = functools.partial(get_borrower, gpu)  # since it starts CUDA
            return ThroughDali(runner, to_tensor, borrower_later).batch_at
        if runner.config.needs_dali:
            return ThroughDali(runner, from_dlpack).batch_at
        runner.prefetcher.tools.convert = functools.partial(_to_tensors, runner.graph.outputs)
        return runner.prefetcher.converted_at


def _to_tensors(names: Sequence[str], arrays: dict[str, Array]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(arrays[name]) for name in names}
