"""Real simulator output, and other projects' layouts, each from a spec alone."""

import itertools

import h5py
import numpy as np
import reference
from support import noise, one_epoch, write

from dali_cosmo import Samples, Spec


def test_the_real_lightcones(real_data, framework, engine):
    names = ["ION_Tvir_MIN", "HII_EFF_FACTOR"]
    spec = Spec(
        files=real_data / "21cmfast/lightcone_*.h5",
        fields={"x": {"dataset": "lightcones/brightness_temp", "axes": "xyz"}},
        labels={"y": {"attribute": [f"InputParameters/astro_params/{name}" for name in names]}},
    )
    out = one_epoch(framework, spec, 3, ["x", "y"], train=False, **engine)
    assert len(out["x"]) == 4
    for number in range(4):
        with h5py.File(real_data / f"21cmfast/lightcone_{number}.h5") as file:
            cone = file["lightcones/brightness_temp"][()]
            parameters = [file["InputParameters/astro_params"].attrs[name] for name in names]
        assert np.array_equal(out["x"][number], cone.astype("f4"))
        assert np.array_equal(out["y"][number], np.float32(parameters))


def test_21cmfast_with_attributes_and_a_vector_in_three_datasets(tmp_path, framework, engine):
    velocity = noise((2, 3, 4, 4, 9), "f8")
    for number in range(2):
        parts = {f"lightcones/velocity_{a}": velocity[number, i] for i, a in enumerate("xyz")}
        with h5py.File(write(tmp_path / f"{number}.h5", parts), "r+") as file:
            file.create_group("InputParameters/astro_params").attrs["ION_Tvir_MIN"] = 4.5 + number
    spec = Spec(
        files=tmp_path / "*.h5",
        fields={"v": {"dataset": list(parts), "axes": "xyz", "vectors": [[0, 1, 2]]}},
        labels={"y": {"attribute": "InputParameters/astro_params/ION_Tvir_MIN"}},
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=16,
    )
    out = one_epoch(framework, spec, 8, ["v", "y"], **engine)
    assert np.array_equal(out["y"], 4.5 + out["index"])
    for v, index, matrix in zip(out["v"], out["index"], out["symmetry"], strict=True):
        assert np.array_equal(v, reference.turn(velocity[index], matrix, [[0, 1, 2]]).astype("f4"))


def test_raw_cosmoflow_gives_random_crops_and_64_tiles(tmp_path, engine):
    """The box has its real size; chunks that were never written keep the file small."""
    corner = noise((128, 128, 128, 4), "i2")
    with h5py.File(tmp_path / "universe.h5", "w") as file:
        full = file.create_dataset("full", (512, 512, 512, 4), "i2", chunks=(64, 64, 64, 4))
        full[128:256, :128, 384:] = corner
        file["unitPar"] = [0.5, -0.5, 0.25, 1]
    spec = Spec(
        files=tmp_path / "universe.h5",
        fields={"x": {"dataset": "full", "axes": "xyzc", "dtype": "int16"}},
        labels={"y": {"dataset": "unitPar"}},
        crop=128,
    )
    tiles = one_epoch("torch", spec, 8, ["y"], train=False, **engine)
    assert tiles["origin"].tolist() == [*map(list, itertools.product(range(0, 512, 128), repeat=3))]
    assert tiles["y"].tolist() == [[0.5, -0.5, 0.25, 1]] * 64
    near = spec.replace(region={"x": [100, 280], "y": [0, 180], "z": [332, 512]}, epoch_size=3)
    crops = one_epoch("torch", near, 1, ["x"], **engine)
    with h5py.File(tmp_path / "universe.h5") as file:
        for crop, (x, y, z) in zip(crops["x"], crops["origin"], strict=True):
            assert crop.any()
            assert np.array_equal(crop, file["full"][x : x + 128, y : y + 128, z : z + 128])


def test_deepcam_has_ranges_per_channel_and_a_mask(tmp_path, framework, engine):
    data, mask = noise((768, 1152, 16), "f4"), noise((768, 1152), "i8") % 3
    lows, highs = data.min((0, 1)), data.max((0, 1)) + np.arange(16)
    spec = Spec(
        files=write(tmp_path / "a.h5", {"climate/data": data, "climate/labels_0": mask}),
        fields={
            "x": {
                "dataset": "climate/data",
                "axes": "xyc",
                "layout": "cxy",
                "normalize": [{"rescale": {"src": [lows, highs], "dst": [0, 1]}}],
            },
            "mask": {"dataset": "climate/labels_0", "axes": "xy", "dtype": "int64"},
        },
    )
    out = one_epoch(framework, spec, 1, ["x", "mask"], **engine)
    assert abs(out["x"][0] - ((data - lows) / (highs - lows)).transpose(2, 0, 1)).max() < 1e-6
    assert np.array_equal(out["mask"][0], mask)


def test_galaxy10_has_compressed_images_and_classes(tmp_path, framework, engine):
    images, classes = noise((10, 256, 256, 3), "u1"), np.arange(10, dtype="u1")[::-1]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"images": images, "ans": classes}, compression="gzip"),
        fields={"x": {"dataset": "images", "axes": "nxyc", "normalize": [{"scale": 1 / 255}]}},
        labels={"y": {"dataset": "ans"}},
    )
    out = one_epoch(framework, spec, 5, ["x", "y"], **engine)
    assert abs(out["x"] - images[out["index"]] / 255).max() < 1e-6
    assert out["y"].dtype == np.int64 and np.array_equal(out["y"], classes[out["index"]])
    assert Samples(spec).num_classes("y") == 10
