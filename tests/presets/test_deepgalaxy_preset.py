"""`presets.deepgalaxy` does what the old loader did, without that loader's faults."""

import re

import h5py
import numpy as np
import pytest
from presets_support import epochs_on_ranks, gather
from support import noise, one_epoch

from dali_cosmo import Samples, presets

RATIOS = (0.25, 0.5, 0.75, 1, 1.25, 1.5)
GROUPS = ["s_0.5_m_1.5", "s_1_m_0.25", "s_1.25_m_1", "s_1.5_m_1"]
CAMERAS = (0, 3, 13)
LABELS = ("time", "size", "mass", "camera")
OUTPUTS = ("image", *LABELS)


def write_films(path, dtype):
    with h5py.File(path, "w") as file:
        for number, group in enumerate(GROUPS):
            for camera in CAMERAS:
                images = noise((7, 4, 4, 1), dtype, seed=20 * number + camera)
                name = f"{group}/images_camera_{camera:02d}"
                file.create_dataset(name, data=images, compression="gzip")
                file[f"{group}/t_myr_camera_{camera:02d}"] = 97 + number + 4.5 * np.arange(7)
    return path


def image_key(image):
    """A dict's key for an image, which the rounding of a division by 255 does not change."""
    return image.astype("f2").tobytes()


def labels_of_old_loader(path, pattern, cameras, t_lim):
    """The labels that the old loader gives each image, by `image_key`."""
    labels = {}
    with h5py.File(path) as file:
        for group in file:
            if not re.match(pattern, group):
                continue
            _, size, _, mass = group.split("_")
            size_class = RATIOS.index(float(size))
            mass_class = RATIOS.index(float(mass))
            for camera in cameras:
                times = file[f"{group}/t_myr_camera_{camera:02d}"][()]
                is_kept = (min(t_lim) <= times) & (times <= max(t_lim))
                time_bins = (times[is_kept] / 5).astype(int)
                images = file[f"{group}/images_camera_{camera:02d}"][is_kept]
                if images.dtype == np.uint8:
                    images = images / 255
                for image, time_class in zip(images, time_bins - time_bins.min(), strict=True):
                    labels[image_key(image)] = [time_class, size_class, mass_class, camera]
    return labels


def delivered_labels(epoch):
    """The labels that our loader gives each image, by `image_key`."""
    rows = np.stack([epoch[name] for name in LABELS], axis=1).tolist()
    return {image_key(image): row for image, row in zip(epoch["image"], rows, strict=True)}


@pytest.mark.parametrize(
    "dtype, pattern, camera_pos, t_lim",
    [("f2", "s_", "*", None), ("u1", "s_1", [3, 13], [116, 107])],
)
def test_values(tmp_path, framework, engine, dtype, pattern, camera_pos, t_lim):
    path = write_films(tmp_path / "a.h5", dtype)
    spec = presets.deepgalaxy(path, pattern, camera_pos, t_lim)
    epoch = one_epoch(framework, spec, 16, OUTPUTS, train=False, **engine)
    cameras = CAMERAS if camera_pos == "*" else camera_pos
    assert delivered_labels(epoch) == labels_of_old_loader(
        path, pattern, cameras, t_lim or [0, 999]
    )


def test_eight_ranks_keep_labels_limits_and_the_remainder(tmp_path):
    path = write_films(tmp_path / "a.h5", "f2")
    expected = labels_of_old_loader(path, "s_", [3], [100, 121])
    assert len(expected) % 8 != 0

    spec = presets.deepgalaxy(path, "s_", 3, [100, 121])
    epochs = epochs_on_ranks(8, spec, 2, OUTPUTS, train=False)
    assert len(gather(epochs, "index")) == len(expected)
    assert delivered_labels({name: gather(epochs, name) for name in OUTPUTS}) == expected


def test_validation_holds_out_whole_films(tmp_path):
    spec = presets.deepgalaxy(write_films(tmp_path / "a.h5", "f2"), "s_")
    spec = spec.replace(splits={"val": {"fraction": 0.25, "by": "group"}})

    def films_of(split):
        samples = Samples(spec, split)
        return {samples.locate(index).dataset for index in range(len(samples))}

    assert len(films_of("train")) == 9
    assert len(films_of("val")) == 3
    assert films_of("train").isdisjoint(films_of("val"))
