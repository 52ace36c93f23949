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
    epoch = one_epoch(framework, spec, 3, ["x", "y"], train=False, **engine)
    assert len(epoch["x"]) == 4
    for number in range(4):
        with h5py.File(real_data / f"21cmfast/lightcone_{number}.h5") as file:
            lightcone = file["lightcones/brightness_temp"][()]
            parameters = [file["InputParameters/astro_params"].attrs[name] for name in names]
        assert np.array_equal(epoch["x"][number], lightcone.astype("f4"))
        assert np.array_equal(epoch["y"][number], np.float32(parameters))


def test_21cmfast_with_attributes_and_a_vector_in_three_datasets(tmp_path, framework, engine):
    velocity = noise((2, 3, 4, 4, 9), "f8")
    dataset_names = [f"lightcones/velocity_{axis}" for axis in "xyz"]
    for number in range(2):
        datasets = dict(zip(dataset_names, velocity[number], strict=True))
        path = write(tmp_path / f"{number}.h5", datasets)
        with h5py.File(path, "r+") as file:
            file.create_group("InputParameters/astro_params").attrs["ION_Tvir_MIN"] = 4.5 + number
    spec = Spec(
        files=tmp_path / "*.h5",
        fields={"v": {"dataset": dataset_names, "axes": "xyz", "vectors": [[0, 1, 2]]}},
        labels={"y": {"attribute": "InputParameters/astro_params/ION_Tvir_MIN"}},
        symmetry={"flip": "xy", "permute": "xy"},
        epoch_size=16,
    )
    epoch = one_epoch(framework, spec, 8, ["v", "y"], **engine)
    assert np.array_equal(epoch["y"], 4.5 + epoch["index"])
    for delivered, index, matrix in zip(epoch["v"], epoch["index"], epoch["symmetry"], strict=True):
        expected = reference.apply_symmetry(velocity[index], matrix, [[0, 1, 2]])
        assert np.array_equal(delivered, expected.astype("f4"))


def test_raw_cosmoflow_gives_random_crops_and_64_tiles(tmp_path, engine):
    """The box has its real size. Only one tile of it is written, which keeps the file small."""
    with h5py.File(tmp_path / "universe.h5", "w") as file:
        box = file.create_dataset("full", (512, 512, 512, 4), "i2", chunks=(64, 64, 64, 4))
        box[128:256, :128, 384:] = noise((128, 128, 128, 4), "i2")
        file["unitPar"] = [0.5, -0.5, 0.25, 1]
    spec = Spec(
        files=tmp_path / "universe.h5",
        fields={"x": {"dataset": "full", "axes": "xyzc", "dtype": "int16"}},
        labels={"y": {"dataset": "unitPar"}},
        crop=128,
    )
    tiles = one_epoch("torch", spec, 8, ["y"], train=False, **engine)
    origins = itertools.product(range(0, 512, 128), repeat=3)
    assert tiles["origin"].tolist() == [list(origin) for origin in origins]
    assert tiles["y"].tolist() == [[0.5, -0.5, 0.25, 1]] * 64

    around_written_tile = {"x": [100, 280], "y": [0, 180], "z": [332, 512]}
    spec = spec.replace(region=around_written_tile, epoch_size=3)
    crops = one_epoch("torch", spec, 1, ["x"], **engine)
    with h5py.File(tmp_path / "universe.h5") as file:
        for crop, (x, y, z) in zip(crops["x"], crops["origin"], strict=True):
            assert crop.any()
            assert np.array_equal(crop, file["full"][x : x + 128, y : y + 128, z : z + 128])


def test_deepcam_has_ranges_per_channel_and_a_mask(tmp_path, framework, engine):
    data = noise((768, 1152, 16), "f4")
    mask = noise((768, 1152), "i8") % 3
    lows = data.min(axis=(0, 1))
    highs = data.max(axis=(0, 1)) + np.arange(16)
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
    epoch = one_epoch(framework, spec, 1, ["x", "mask"], **engine)
    rescaled = (data - lows) / (highs - lows)
    assert abs(epoch["x"][0] - rescaled.transpose(2, 0, 1)).max() < 1e-6
    assert np.array_equal(epoch["mask"][0], mask)


def test_galaxy10_has_compressed_images_and_classes(tmp_path, framework, engine):
    images = noise((10, 256, 256, 3), "u1")
    classes = np.arange(10, dtype="u1")[::-1]
    spec = Spec(
        files=write(tmp_path / "a.h5", {"images": images, "ans": classes}, compression="gzip"),
        fields={"x": {"dataset": "images", "axes": "nxyc", "normalize": [{"scale": 1 / 255}]}},
        labels={"y": {"dataset": "ans"}},
    )
    epoch = one_epoch(framework, spec, 5, ["x", "y"], **engine)
    assert abs(epoch["x"] - images[epoch["index"]] / 255).max() < 1e-6
    assert epoch["y"].dtype == np.int64
    assert np.array_equal(epoch["y"], classes[epoch["index"]])
    assert Samples(spec).num_classes("y") == 10
