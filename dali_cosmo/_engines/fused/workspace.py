"""The working memory of the fused engine's kernels, for one thread."""

from collections.abc import Sequence

import numpy as np

from dali_cosmo._arrays import Array, address_of, aligned_bytes
from dali_cosmo._engines.fused.prefetch import MOST_BURSTS, Ahead, Burst
from dali_cosmo._engines.fused.recipes import Recipes
from dali_cosmo._engines.fused.records import Job, Lines, Output, OutputView, Stage, strip_bytes
from dali_cosmo._sampling.plan import Draws


class Workspace:
    def __init__(self, recipes: Sequence[Recipes], run_stage: int, batch_size: int) -> None:
        self._kept: list[Array] = []
        fields, itemsize = [each.field for each in recipes], recipes[0].field.cutout.dtype.itemsize
        channels = max(len(field.picks) for field in fields)
        strip = strip_bytes(channels, itemsize)
        self._suspects = np.zeros((len(fields), batch_size), np.int64)
        outputs = np.zeros(len(fields), Output.dtype)
        outputs["recipes"] = [each.address for each in recipes]
        outputs["suspects"] = list(map(address_of, self._suspects))
        bursts = self._keep(np.empty(MOST_BURSTS, Burst.dtype))
        ahead = Ahead.holding(bursts=bursts, asked=bursts, listed=bursts)
        factors = np.zeros(2 * max(len(field.steps) for field in fields) + 1)
        job = Job.holding(
            outputs=self._keep(outputs),
            num_outputs=len(fields),
            itemsize=itemsize,
            run_stage=run_stage,
            stage=self._keep(Stage.holding()),
            lines=self._keep(Lines.holding(factors=self._keep(factors), ahead=self._keep(ahead))),
            strip=self._keep(aligned_bytes(strip)),
            sheets=self._keep(np.empty(channels, OutputView.dtype)),
            other_sheets=self._keep(np.empty(channels, OutputView.dtype)),
        )
        self.job, self._symmetries, self._has_suspects = (
            self._keep(job),
            job["symmetries"],
            job["has_suspects"],
        )
        self._addresses, self._strides = outputs["address"], outputs["stride"]
        self._packings = {}
        for at, each in enumerate(recipes):
            if each.packed:
                rows = np.empty((batch_size, len(each.packed.kinds), len(each.channel_of_lane)))
                outputs[["packings", "packing_stride"]][at] = address_of(rows), rows.strides[0]
                self._packings[each.packed] = rows, each.channel_of_lane
        self._buffer = np.empty(0, np.uint8)

    def aim(self, draws: Draws, outs: Sequence[Array]) -> None:
        self._symmetries[0] = address_of(draws.symmetry)
        for at, out in enumerate(outs):
            self._addresses[at], self._strides[at] = address_of(out), out.strides[0]
        for packed, (rows, channels) in self._packings.items():
            rows[: len(draws.index)] = packed.numbers(draws)[:, channels].swapaxes(1, 2)

    def buffer(self, size: int) -> int:
        if len(self._buffer) < size:
            self._buffer = aligned_bytes(size)
        return address_of(self._buffer)

    def take_suspects(self) -> list[list[int]]:
        """Each field and row in which a value lay outside its safe range."""
        if not self._has_suspects[0]:
            return []
        found: list[list[int]] = np.argwhere(self._suspects).tolist()
        self._has_suspects[0] = self._suspects[:] = 0
        return found

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return address_of(array)
