"""The Well's usual task, and its own loader as a peer."""

import functools
import itertools
from typing import Any

import numpy as np
import yaml

from benchmarks.case import Case, Draw
from benchmarks.contender import Batches, Delivery, Setup
from dali_cosmo import presets
from pipelines.well.make_data import FIELDS, write_data_set


class Well(Case):
    """Four frames of an MHD simulation as the input, and the next one as the target."""

    name = "well"
    batch_size = 4
    is_channels_last = True
    symmetric_axes = 3
    is_plain = False
    PAST = 4

    @property
    def frames(self) -> int:
        return 12 if self.is_small else 100

    def write(self) -> None:
        write_data_set(self.folder, {"train": 1}, self.frames, 8 if self.is_small else 64)

    def spec(self) -> dict[str, Any]:
        spec = presets.the_well(self.folder, self.PAST, normalization="zscore")
        return spec.replace(symmetry={"flip": "xyz", "permute": "xyz"}).to_dict()

    def count(self) -> int:
        return 2 * (self.frames - self.PAST)

    def read(self, draw: Draw) -> list[np.ndarray]:
        """The five frames of each dataset."""
        file, first = divmod(draw.index, self.frames - self.PAST)
        path = self._files[file]
        frames = slice(first, first + self.PAST + 1)
        return [self.dataset(path, f"{group}/{name}")[0, frames] for name, group in FIELDS.items()]

    def sample(self, draw: Draw) -> list[np.ndarray]:
        density, *vectors = self.read(draw)
        channels = [density]
        for vector in vectors:
            channels += [vector[..., axis] for axis in draw.order]
        flips = [-1 if is_mirrored else 1 for is_mirrored in draw.flips]
        handedness = round(np.linalg.det(np.eye(3)[list(draw.order)] * flips))
        signs = [1, *(handedness * sign for sign in flips), *flips]  # B is a pseudovector
        order = [0, *(axis + 1 for axis in draw.order)]
        mirrored = [axis + 1 for axis in range(3) if draw.flips[axis]]
        views = [np.flip(channel.transpose(order), mirrored) for channel in channels]
        frames = np.stack(views, -1)
        rows = frames.reshape(-1, frames.shape[-2] * len(signs))  # NumPy is faster on long rows
        rows *= np.tile(signs / self._stats["std"], frames.shape[-2]).astype(np.float32)
        rows -= np.tile(self._stats["mean"] / self._stats["std"], frames.shape[-2]).astype("f4")
        frames = rows.reshape(frames.shape)
        return [frames[: self.PAST], frames[self.PAST :]]

    @functools.cached_property
    def _files(self) -> list[Any]:
        return sorted(self.folder.glob("data/train/*"))

    @functools.cached_property
    def _stats(self) -> dict[str, np.ndarray]:
        stats = yaml.safe_load((self.folder / "stats.yaml").read_text())
        return {key: np.hstack([stats[key][name] for name in FIELDS]) for key in ("mean", "std")}


def the_wells_loader(setup: Setup, workers: int) -> Batches:
    """The Well's loader, without the grids and boundary codes that dali_cosmo does not deliver."""
    from the_well.data import WellDataset, augmentation, normalization
    from torch.utils.data import DataLoader

    dataset = WellDataset(
        str(setup.case.folder),
        well_split_name="train",
        n_steps_input=Well.PAST,
        use_normalization=True,
        normalization_type=normalization.ZScoreNormalization,
        return_grid=False,
        boundary_return_type=None,
        transform=augmentation.Compose(
            augmentation.RandomAxisFlip(), augmentation.RandomAxisPermute()
        ),
    )
    loader = DataLoader(
        dataset,
        setup.case.batch_size,
        sampler=(setup.case.draw(position).index for position in itertools.count(setup.first)),
        num_workers=workers,
        pin_memory=setup.gpu is not None,
    )
    for batch in loader:
        names = "input_fields", "output_fields"
        yield Delivery([batch[name].to(setup.device, non_blocking=True) for name in names], None)
        del batch
