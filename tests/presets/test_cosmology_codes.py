"""The loaders of four published cosmology codes, with nothing left to the training loop."""

import numpy as np
import pytest
import reference
from support import ALL_48, close, noise, one_epoch, write

from dali_cosmo import Spec


def test_vdm4cdm_takes_shifted_logarithms_of_paired_boxes_and_leaves_some_out(tmp_path):
    boxes = {"stars": noise((6, 8, 8, 8), "f4").round(-2), "cdm": noise((6, 8, 8, 8), "f4", 1)}
    parameters = noise((6, 6), "f4")
    np.savetxt(tmp_path / "params.txt", parameters)
    shifts = {"stars": 1, "cdm": 0.5}
    fields = {}
    for name, values in boxes.items():
        np.save(tmp_path / f"Grids_{name}.npy", values)
        steps = [{"shift": shifts[name]}, "log10", {"standardize": {"mean": 1, "std": 0.5}}]
        file = tmp_path / f"Grids_{name}.npy"
        fields[name] = {"file": file, "axes": "nxyz", "layout": "cxyz", "normalize": steps}
    spec = Spec(
        files=tmp_path / "Grids_cdm.npy",
        fields=fields,
        labels={"y": {"file": tmp_path / "params.txt"}},
        select={"exclude": [2, 4]},
        crop=4,
        periodic="xyz",
        symmetry=ALL_48,
    )
    epoch = one_epoch("torch", spec, 4, ["stars", "cdm", "y"])
    rows = np.array([0, 1, 3, 5])[epoch["index"]]
    assert np.bincount(rows).tolist() == [8, 8, 0, 8, 0, 8]
    close(epoch["y"], parameters[rows])
    for name, values in boxes.items():
        draws = zip(rows, epoch["origin"], epoch["symmetry"], strict=True)
        crops = np.array(
            [
                reference.apply_symmetry(reference.cut(values[row][None], origin, [4] * 3), matrix)
                for row, origin, matrix in draws
            ]
        )
        close(epoch[name], (np.log10(crops + shifts[name]) - 1) / 0.5, atol=1e-6)
        close(spec.invert(name, epoch[name]), crops, atol=1e-4)


def test_skatr_has_an_archive_for_each_lightcone_and_a_signed_logarithm(tmp_path):
    lightcones = noise((6, 4, 4, 10), "f4") - 70
    parameters = noise((6, 6), "f4")
    for number in range(6):
        save = np.savez_compressed if number % 2 else np.savez
        save(tmp_path / f"run{number}.npz", image=lightcones[number], label=parameters[number])
    to_unit_range = {"rescale": {"src": [-2, 100], "dst": [0, 1]}}
    spec = Spec(
        files=tmp_path / "run*.npz",
        fields={
            "x": {"dataset": "image", "axes": "xyz", "layout": "cxyz", "normalize": ["symlog"]}
        },
        labels={
            "y": {
                "dataset": "label",
                "normalize": [{"only": [3], "steps": ["log10"]}, to_unit_range],
            }
        },
        symmetry={"flip": "xy", "permute": "xy"},
    )
    epoch = one_epoch("torch", spec, 3, ["x", "y"])
    draws = zip(epoch["index"], epoch["symmetry"], strict=True)
    turned = np.array(
        [reference.apply_symmetry(lightcones[n][None], matrix) for n, matrix in draws]
    )
    close(epoch["x"], np.sign(turned) * np.log(1 + abs(turned.astype("f8"))))
    close(spec.invert("x", epoch["x"]), turned)
    expected = parameters[epoch["index"]].astype("f8")
    close(spec.invert("y", epoch["y"]), expected, atol=1e-5)
    expected[:, 3] = np.log10(expected[:, 3])
    close(epoch["y"], (expected + 2) / 102)


def test_fair_universe_scatters_pixels_through_a_mask_with_noise_fixed_in_validation(tmp_path):
    mask = noise((60, 20), "f4") > 30
    kappa = noise((5, 4, mask.sum()), "f2")  # cosmology, realisation, unmasked pixel
    parameters = noise((5, 4, 5), "f4")
    np.save(tmp_path / "kappa.npy", kappa)
    np.save(tmp_path / "label.npy", parameters)
    spec = Spec(
        files=tmp_path / "kappa.npy",
        fields={"kappa": {"axes": "nnx"}},
        labels={"y": {"file": tmp_path / "label.npy", "axes": "nnc", "columns": [0, 1]}},
        splits={"val": {"fraction": 0.4}},
    )

    def observe(sample, rng):
        image = np.zeros((1, *mask.shape), np.float32)
        image[0, mask] = sample["kappa"] + rng.normal(0, 0.25, mask.sum())
        return {"image": image, "y": sample["y"]}

    def read(split, seed):
        """Give each sample's shape noise, by its cosmology and realisation."""
        epoch = one_epoch(
            "torch", spec, 4, ["image", "y"], map_sample=observe, split=split, seed=seed
        )
        assert not epoch["image"][:, 0, ~mask].any()
        residuals = {}
        for image, y in zip(epoch["image"], epoch["y"], strict=True):
            [row] = map(tuple, np.argwhere((parameters[..., :2] == y).all(axis=2)).tolist())
            residuals[row] = image[0, mask] - kappa[row]
        assert np.std(list(residuals.values())) == pytest.approx(0.25, rel=0.05)
        return residuals

    train, val = read("train", 0), read("val", 0)
    assert (len(train), len(val)) == (12, 8)
    assert not {cosmology for cosmology, _ in train} & {cosmology for cosmology, _ in val}
    assert all((residual == val[row]).all() for row, residual in read("val", 1).items())
    assert all((residual != train[row]).any() for row, residual in read("train", 1).items())


def test_ssl_legacysurvey_has_two_views_that_scikit_image_augments(tmp_path):
    transform = pytest.importorskip("skimage.transform")
    filters = pytest.importorskip("skimage.filters")
    images = noise((8, 3, 24, 24), "f4")
    spec = Spec(
        files=write(tmp_path / "images.h5", {"images": images}),
        fields={"x": {"dataset": "images", "axes": "ncxy", "layout": "xyc"}},
        crop=20,  # which is the jitter
        symmetry={"flip": "xy"},
    )

    def augment(image, angle, blur):
        rotated = transform.rotate(image, angle, order=1)
        blurred = filters.gaussian(rotated, blur, channel_axis=-1)
        return blurred[4:-4, 4:-4].transpose(2, 0, 1)

    def draw_view(sample, rng):
        settings = rng.uniform([0, 0], [360, 1])
        return {"x": augment(sample["x"], *settings), "settings": settings}

    epoch = one_epoch("torch", spec, 8, ["x", "settings"], views=2, map_sample=draw_view)
    assert sorted(epoch["index"][::2]) == list(range(8))
    assert (epoch["index"][::2] == epoch["index"][1::2]).all()
    assert len(np.unique(epoch["settings"])) == 16 * 2
    for row, view in enumerate(epoch["x"]):
        crop = reference.cut(images[epoch["index"][row]], epoch["origin"][row], [20, 20])
        image = reference.apply_symmetry(crop, epoch["symmetry"][row]).transpose(1, 2, 0)
        close(view, augment(image, *epoch["settings"][row]))
