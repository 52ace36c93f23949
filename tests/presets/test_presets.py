"""Each preset does what its old loader did, without that loader's faults."""

import re

import h5py
import numpy as np
import pytest
import reference
from support import noise, one_epoch, write

from dali_cosmo import DataError, Samples, SpecError, presets
from dali_cosmo.torch import Loader


def on_ranks(count, spec, batch_size, names, **options):
    return [
        one_epoch("torch", spec, batch_size, names, shard_id=rank, num_shards=count, **options)
        for rank in range(count)
    ]


def joined(ranks, name):
    return np.concatenate([rank[name][rank["valid"]] for rank in ranks])


class TestCosmoFlow:
    LENGTHS = (4, 4, 3, 4, 4, 2, 4, 4, 3, 4, 5)

    @pytest.fixture
    def config(self, tmp_path):
        (tmp_path / "cubes").mkdir()
        for number, length in enumerate(self.LENGTHS):
            datasets = {"3Dmap": noise((length, 4, 4, 4, 12), "u2", number)}
            datasets["unitPar"] = noise((length, 4), "f4", number)
            write(tmp_path / f"cubes/PeterA_2019_05_4parE-rec{number}.h5", datasets)
        (tmp_path / "old.yaml").write_text(
            f"splitIdx:\n  val: [10]\n  train: {list(range(9, -1, -1))}\nsubDir: /cubes/\n"
            f"frameCnt: 128\nparNames: [a, b]\nsourceDir: {{cfs: /other, prj: {tmp_path}}}\n"
        )
        return tmp_path / "old.yaml"

    def stored(self, config, name, numbers):
        paths = (config.parent / f"cubes/PeterA_2019_05_4parE-rec{n}.h5" for n in numbers)
        return np.concatenate([h5py.File(path)[name][()] for path in paths])

    def test_values(self, config, framework, engine):
        out = one_epoch(framework, presets.cosmoflow(config), 4, ["x", "y"], **engine)
        for name, dataset in (("x", "3Dmap"), ("y", "unitPar")):
            expected = self.stored(config, dataset, range(9, -1, -1)).astype("f4")
            assert out[name].dtype == "f4" and np.array_equal(out[name], expected[out["index"]])

    def test_ten_files_on_four_ranks_are_read_once_in_equal_steps(self, config):
        ranks = on_ranks(4, presets.cosmoflow(config), 3, [])
        assert [len(rank["index"]) for rank in ranks] == [9] * 4
        assert sorted(joined(ranks, "index")) == list(range(36))

    def test_one_validation_file_on_four_ranks_gives_the_true_mean(self, config):
        ranks = on_ranks(4, presets.cosmoflow(config), 2, ["y"], split="val")
        assert joined(ranks, "y").mean() == pytest.approx(
            self.stored(config, "unitPar", [10]).mean()
        )

    def test_an_empty_subdir_is_the_root_and_another_empty_key_is_named(self, config):
        text, spec = config.read_text(), presets.cosmoflow(config)
        config.write_text(text.replace("/cubes/", "").replace("}\n", "/cubes}\n"))
        assert presets.cosmoflow(config) == spec
        config.write_text(text.replace(str(config.parent), ""))
        with pytest.raises(SpecError, match="line 7: sourceDir.prj is empty"):
            presets.cosmoflow(config)

    def test_a_dead_reader_is_an_error(self, config):
        with Loader(presets.cosmoflow(config), 4) as loader:
            (config.parent / "cubes/PeterA_2019_05_4parE-rec3.h5").unlink()
            with pytest.raises(DataError, match="rec3.h5: 3Dmap, row .* was deleted"):
                list(loader)

    def test_the_host_hands_over_the_stored_type(self, config):
        with Loader(presets.cosmoflow(config), 4, engine="dali") as loader:
            assert loader._runner.graph.array_specs[0] == ("x", (4, 4, 4, 12), np.uint16)

    def test_a_shard_in_two_splits_warns(self, config):
        config.write_text(config.read_text().replace("[10]", "[10, 3]"))
        with pytest.warns(UserWarning, match=r"shards \[3\] are in both val and train"):
            presets.cosmoflow(config)


class TestNyx:
    BOXES = {"Nbody": noise((4, 7, 7, 7), "f8"), "Hydro": noise((5, 7, 7, 7), "f4", 1)}

    @pytest.fixture
    def config(self, tmp_path):
        write(tmp_path / "train.h5", self.BOXES)
        write(tmp_path / "val.h5", {name: box[:, :6, :6, :6] for name, box in self.BOXES.items()})
        (tmp_path / "old.yaml").write_text(
            f"base: &base\n  train_path: {tmp_path}/train.h5\n  val_path: {tmp_path}/val.h5\n"
            "  data_size: 4\n  Nsamples: 64\n  Nsamples_val: 8\n  box_size: [7, 6]\n  lr: 2E-4\n"
            "  data_loader_config: lowmem\n  use_cache: None\n"
            "long:\n  <<: *base\n  Nsamples: 512\n"
            "small:\n  <<: *base\n  box_size: 5\n"
        )
        return tmp_path / "old.yaml"

    @pytest.mark.parametrize("axes, vectors", [(None, []), ("zxy", [[2, 3, 1]])])
    def test_values_and_velocities(self, config, framework, engine, axes, vectors):
        spec = presets.nyx(config, velocity_axes=axes)
        out = one_epoch(framework, spec, 16, ["inp", "tar"], **engine)
        for name, box in zip(("inp", "tar"), self.BOXES.values(), strict=True):
            for crop, (x, y, z), matrix in zip(
                out[name], out["origin"], out["symmetry"], strict=True
            ):
                stored = box[:, x : x + 4, y : y + 4, z : z + 4].astype("f4")
                assert np.array_equal(crop, reference.turn(stored, matrix, vectors))

    def test_all_48_symmetries_and_the_last_origin_are_drawn(self, config):
        out = one_epoch("torch", presets.nyx(config, "long"), 64, [])
        assert len(out["index"]) == 512 and len(np.unique(out["symmetry"], axis=0)) == 48
        assert (out["origin"].min(0) == 0).all() and (out["origin"].max(0) == 3).all()
        assert one_epoch("torch", presets.nyx(config, "small"), 64, [])["origin"].max() == 1

    def test_validation_is_the_same_every_time(self, config):
        with Loader(presets.nyx(config), 8, split="val") as loader:
            [first], [second] = loader, loader
        other_seed = one_epoch("torch", presets.nyx(config), 8, ["inp"], split="val", seed=5)
        assert np.array_equal(first["inp"].cpu(), second["inp"].cpu())
        assert np.array_equal(first["inp"].cpu(), other_seed["inp"])

    def test_ranks_draw_differently(self, config):
        first, second = on_ranks(2, presets.nyx(config), 8, [])
        assert len(first["origin"]) == 32
        assert (first["origin"] != second["origin"]).any(1).mean() > 0.8


class TestLightcones:
    CONES, PARAMS = noise((6, 8, 8, 20), "f4"), np.linspace([4, 10], [6, 250], 6)
    WINDOW = {"HII_DIM": 6, "num_redshift": 12, "startat": 5}

    @pytest.fixture
    def path(self, tmp_path):
        with h5py.File(tmp_path / "LEN128-DIM64-Tvir[4, 6]-zeta[10, 250].h5", "w") as file:
            file.create_dataset("brightness_temp", data=self.CONES, chunks=(1, 8, 8, 7))
            file["params/values"], file["params/keys"] = self.PARAMS, ["Tvir", "zeta"]
            return file.filename

    @pytest.mark.parametrize("dim", [2, 3])
    def test_values(self, path, framework, engine, dim):
        ranges = {"images": {0: [0, 80]}, "params": {0: [4, 6], 1: [10, 250]}}
        spec = presets.lightcones(path, dim=dim, ranges_dict=ranges, **self.WINDOW)
        out = one_epoch(framework, spec.replace(epoch_size=64), 16, ["image", "params"], **engine)
        windows = self.CONES[:, :6, :6, 5:17] if dim == 3 else self.CONES[:, 0, :6, 5:17]
        assert len(np.unique(out["symmetry"], axis=0)) == (8 if dim == 3 else 2)
        assert (out["symmetry"][:, -1, -1] == 1).all()
        for image, index, matrix in zip(out["image"], out["index"], out["symmetry"], strict=True):
            expected = reference.turn(windows[index][None], matrix) / 80 * 2 - 1
            np.testing.assert_allclose(image, expected, atol=1e-6)
        expected = (self.PARAMS[out["index"]] - [4, 10]) / [2, 240]
        np.testing.assert_allclose(out["params"], expected, atol=1e-6)

    def test_choosing_samples(self, path):
        def rows(**arguments):
            samples = Samples(presets.lightcones(path, **self.WINDOW, **arguments))
            assert np.array_equal(
                samples[0]["image"][0], self.CONES[samples.locate(0).row, 0, :6, 5:17]
            )
            return [samples.locate(index).row for index in range(len(samples))]

        assert (
            rows() == list(range(6)) and rows(num_image=2) == [0, 1] and rows(idx=[1, 4]) == [1, 4]
        )
        assert len(set(rows(num_image=4, idx="random"))) == 4

    def test_flips_and_dropout_are_drawn_at_each_visit(self, path):
        spec = presets.lightcones(path, 1, drop_prob=0.5, **self.WINDOW)
        with Loader(spec, 1, outputs=["symmetry", "params"]) as loader:
            seen = {(int(m[0, 0, 0]), bool(p.any())) for _ in range(30) for m, p in loader}
        assert len(seen) == 4

    def test_a_window_past_the_end_is_an_error(self, path):
        with pytest.raises(SpecError, match=r"region.z: \[9, 21\] reaches past the end"):
            Samples(presets.lightcones(path, **{**self.WINDOW, "startat": 9}))

    def test_under_srun_and_torchrun_rank_wins(self, path, monkeypatch):
        slurm = {"SLURM_PROCID": 0, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
        for name, value in {**slurm, "RANK": 2, "WORLD_SIZE": 3}.items():
            monkeypatch.setenv(name, str(value))
        spec = presets.lightcones(path, **self.WINDOW)
        assert one_epoch("torch", spec, 1, [], train=False)["index"].tolist() == [2, 5]


class TestDeepGalaxy:
    RATIOS = (0.25, 0.5, 0.75, 1, 1.25, 1.5)

    def write(self, path, dtype):
        with h5py.File(path, "w") as file:
            for seed, group in enumerate(["s_0.5_m_1.5", "s_1_m_0.25", "s_1.25_m_1", "s_1.5_m_1"]):
                for camera in (0, 3, 13):
                    images = noise((7, 4, 4, 1), dtype, 20 * seed + camera)
                    name = f"{group}/images_camera_{camera:02d}"
                    file.create_dataset(name, data=images, compression="gzip")
                    file[f"{group}/t_myr_camera_{camera:02d}"] = 97 + seed + 4.5 * np.arange(7)
        return path

    def old_loader(self, path, pattern, cameras, t_lim):
        """The labels that the old loader gives each image, keyed by the image's bytes."""
        found = {}
        with h5py.File(path) as file:
            for group in filter(re.compile(pattern).match, file):
                size, mass = (self.RATIOS.index(float(text)) for text in group.split("_")[1::2])
                for camera in cameras:
                    times = file[f"{group}/t_myr_camera_{camera:02d}"][()]
                    kept = (min(t_lim) <= times) & (times <= max(t_lim))
                    classes = (times[kept] / 5).astype(int)
                    images = file[f"{group}/images_camera_{camera:02d}"][kept]
                    images = images / 255 if images.dtype == np.uint8 else images
                    for image, time in zip(images, classes - classes.min(), strict=True):
                        found[image.astype("f2").tobytes()] = [time, size, mass, camera]
        return found

    def by_image(self, out):
        labels = np.stack([out[name] for name in ("time", "size", "mass", "camera")], 1).tolist()
        return dict(zip((i.astype("f2").tobytes() for i in out["image"]), labels, strict=True))

    NAMES = ("image", "time", "size", "mass", "camera")

    @pytest.mark.parametrize(
        "dtype, pattern, camera_pos, t_lim",
        [("f2", "s_", "*", None), ("u1", "s_1", [3, 13], [116, 107])],
    )
    def test_values(self, tmp_path, framework, engine, dtype, pattern, camera_pos, t_lim):
        path = self.write(tmp_path / "a.h5", dtype)
        spec = presets.deepgalaxy(path, pattern, camera_pos, t_lim)
        out = one_epoch(framework, spec, 16, self.NAMES, train=False, **engine)
        cameras = (0, 3, 13) if camera_pos == "*" else camera_pos
        assert self.by_image(out) == self.old_loader(path, pattern, cameras, t_lim or [0, 999])

    def test_eight_ranks_keep_labels_limits_and_the_remainder(self, tmp_path):
        path = self.write(tmp_path / "a.h5", "f2")
        ranks = on_ranks(
            8, presets.deepgalaxy(path, "s_", 3, [100, 121]), 2, self.NAMES, train=False
        )
        expected = self.old_loader(path, "s_", [3], [100, 121])
        assert len(expected) % 8 and len(joined(ranks, "index")) == len(expected)
        assert self.by_image({name: joined(ranks, name) for name in self.NAMES}) == expected

    def test_validation_holds_out_whole_films(self, tmp_path):
        spec = presets.deepgalaxy(self.write(tmp_path / "a.h5", "f2"), "s_")
        spec = spec.replace(splits={"val": {"fraction": 0.25, "by": "group"}})
        train, val = (
            {samples.locate(index).dataset for index in range(len(samples))}
            for samples in (Samples(spec), Samples(spec, "val"))
        )
        assert (len(train), len(val), len(train | val)) == (9, 3, 12)
