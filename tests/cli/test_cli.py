"""The `dali-cosmo` command."""

import time

import h5py
import numpy as np
import pytest
import yaml
from support import ALL_48, damage_chunk, noise, numbered_shards, python_command, run, saved, write

from dali_cosmo import Samples
from dali_cosmo._cli import field_reader
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._loader.prefetch.prefetcher import Prefetcher


def one_field(folder, stored, storage=None, **field):
    path = write(folder / "a.h5", {"v": stored}, **(storage or {}))
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxyc", **field}}}


@pytest.mark.parametrize("command", ["inspect", "check", "stats", "preview", "bench", "demo"])
def test_each_command_has_help(command):
    program = python_command("from dali_cosmo._cli.app import main; main()", command, "--help")
    assert "Usage: " in run(program).stdout


@pytest.mark.slow
def test_help_and_the_demo_need_no_framework_and_help_no_dali():
    program = """
        import sys
        sys.modules.update(dict.fromkeys(sys.argv.pop().split()))
        from dali_cosmo._cli.app import main
        main()
    """
    assert (
        "preview" in run(python_command(program, "--help", "nvidia llvmlite h5py pydantic")).stdout
    )
    printed = run(python_command(program, "demo", "torch tensorflow matplotlib")).stdout
    assert "equal to h5py" in printed and "samples/s" in printed


def test_inspect_folds_groups_and_files_and_prints_names_as_they_are(cli, tmp_path):
    for number in range(2):
        films = {f"s_{s}/cam{c:02d}": np.ones((3 + number, 4)) for s in (0.5, 1) for c in range(3)}
        names = {"[bold]a[/]\x1b[2J:smile:": np.ones(9), "text": [b"a"]}
        with h5py.File(write(tmp_path / f"{number}.h5", films), "r+") as file:
            for name, stored in names.items():
                file.create_dataset(name, data=stored, compression="lzf")
    lines = [" ".join(line.split()) for line in cli("inspect", tmp_path).out.splitlines()]
    assert lines[0].endswith("0.h5 and 1 file like it")
    assert (
        r"[bold]a[/]\x1b[2J:smile: (9,) float64 (9,) lzf chunked: lzf decoded by the loader"
        in lines
    )
    assert any(line.startswith("s_*/cam* (6 alike) (3..4, 4) float64") for line in lines)
    assert any(line.startswith("text") and "holds strings" in line for line in lines)
    [kind] = cli("inspect", tmp_path / "0.h5", "--json")
    assert [(d["name"], len(d["paths"]), d["read_path"]) for d in kind["datasets"]][1:] == [
        ("s_*/cam*", 6, "contiguous"),
        ("text", 1, "none"),
    ]


def test_errors_go_to_stderr_without_a_traceback(cli, shards, tmp_path):
    (tmp_path / "rec1.h5").write_text("")
    printed = cli("inspect", tmp_path, code=1)
    assert "cube" in printed.out and printed.err.startswith("Error: ") and "is empty" in printed.err
    for command in ("check", "stats", "bench"):
        assert cli(command, tmp_path / "no.yaml", code=1).err.count("\n") == 1
    assert "inspect --spec" in cli("check", tmp_path / "rec0.h5", code=1).err


def test_check_counts(cli, shards, tmp_path):
    spec = saved(tmp_path, **shards, crop=2, splits={"val": {"fraction": 0.3}})
    report = cli("check", spec, "--batch-size", 5, "--shards", 2, "--json")
    counts = {n: (s["samples"], s["epoch_size"], s["steps"]) for n, s in report["splits"].items()}
    assert counts == {"train": (9, 72, 7), "val": (4, 32, 4)}
    assert report["splits"]["val"]["batch"]["x"] == {"shape": [5, 2, 2, 2], "dtype": "float32"}
    assert report["warnings"] == report["bad_samples"] == []
    assert "(5, 2, 2, 2)" in cli("check", spec, "--batch-size", 5).out


CUBES = noise((8, 4, 4, 2), "f4")


@pytest.mark.parametrize(
    "stored, storage, field, warning",
    [
        (CUBES, {"chunks": CUBES.shape, "compression": "gzip"}, {}, "about 8 times the bytes"),
        (CUBES, {"chunks": CUBES.shape}, {}, None),
        (CUBES - 50, {}, {"normalize": "log"}, "x has NaN or infinity after normalising, in 8"),
        (CUBES * 1e-17, {}, {}, r"channels [0, 1] would fade to zero"),
        (CUBES * 1e-17, {}, {"normalize": {"scale": 1e15}}, None),
        (CUBES * [1, 1e4], {}, {}, "channels [1] would overflow"),
        (CUBES + 3e4, {}, {}, "would blur"),
        ((CUBES * 99).astype("u2"), {}, {"dtype": "float16"}, "rounded above 2048"),
    ],
)
def test_check_warns(cli, tmp_path, stored, storage, field, warning):
    printed = cli("check", saved(tmp_path, **one_field(tmp_path, stored, storage, **field)))
    assert warning in printed.err if warning else not printed.err


def test_a_deep_check_lists_every_bad_sample(cli, tmp_path):
    keys = numbered_shards(tmp_path, [90], fletcher32=True, chunks=(1, 4, 4, 4))
    with h5py.File(tmp_path / "rec0.h5", "r+") as file:
        file["cube"][88, 3, 3, 3] = np.nan  # outside the centred tile
    damage_chunk(tmp_path / "rec0.h5", "cube", 41)
    report = cli("check", saved(tmp_path, **keys, crop=3), "--deep", "--json", code=1)
    assert [sample["index"] for sample in report["bad_samples"]] == [41, 88]
    assert "checksum" in report["bad_samples"][0]["cause"]


def test_stats_equal_numpy_and_their_step_standardises(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_VALUES_PER_SUBVOLUME", 50)
    stored = noise((6, 7, 9, 3), "f8") + np.array([0, 1e9, 5])
    keys = one_field(
        tmp_path, stored, normalize=[{"scale": 2}, {"standardize": {"mean": 9, "std": 9}}]
    )
    keys["select"] = {"first": 5}
    found = cli("stats", saved(tmp_path, **keys), "--json")["x"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(found[name], getattr(2 * stored[:5], name)((0, 1, 2)), 1e-8)
    [line] = (
        line
        for line in cli("stats", tmp_path / "spec.yaml").out.splitlines()
        if "normalize" in line
    )
    keys["fields"]["x"] |= yaml.safe_load(line)
    delivered = np.stack([sample["x"] for sample in Samples(keys)]).reshape(-1, 3)
    np.testing.assert_allclose([delivered.mean(0), delivered.std(0) - 1], 0, atol=1e-4)


def test_stats_keep_a_vector_a_vector(cli, tmp_path):
    spec = saved(tmp_path, **one_field(tmp_path, CUBES, vectors=[0, 1]))
    [step] = cli("stats", spec, "--json")["x"]["normalize"]
    size = np.sqrt(np.mean(CUBES.astype("f8") ** 2))
    assert step["standardize"] == {"mean": [0, 0], "std": pytest.approx([size] * 2, 1e-5)}


def test_check_lists_the_first_of_many_bad_samples(cli, tmp_path):
    spec = saved(tmp_path, **one_field(tmp_path, np.full((23, 1, 1, 1), np.nan)))
    printed = cli("check", spec, "--deep", code=1).err
    assert printed.count("train sample ") == 20 and "and 3 more" in printed


def test_stats_standardize_before_a_last_fill(cli, tmp_path):
    stored = np.float32([10, 12, np.nan]).reshape(3, 1, 1, 1)
    keys = one_field(tmp_path, stored, normalize=[{"fill_nan": 0}])
    keys["fields"]["x"]["normalize"] = cli("stats", saved(tmp_path, **keys), "--json")["x"][
        "normalize"
    ]
    assert [sample["x"].item() for sample in Samples(keys)] == [-1, 1, 0]


@pytest.mark.parametrize("constant", [0.1, 1 / 3, 288.15])
def test_a_constant_channel_gets_std_1_and_not_its_rounding_error(cli, tmp_path, constant):
    stored = np.full((7, 7, 2, 2), constant, "f8")
    stored[..., 0] = 17, 23
    found = cli("stats", saved(tmp_path, **one_field(tmp_path, stored)), "--json")["x"]
    assert found["std"] == [3, 0] and found["normalize"][0]["standardize"]["std"] == [3, 1]


def test_stats_leave_a_mask_alone(cli, tmp_path):
    stored = np.float32([10, 12, np.nan]).reshape(3, 1, 1, 1)
    keys = one_field(tmp_path, stored, normalize=[{"clip": [1, 1]}, {"fill_nan": 0}])
    found = cli("stats", saved(tmp_path, **keys), "--json")
    keys["fields"]["x"]["normalize"] = found["x"]["normalize"]
    assert [sample["x"].item() for sample in Samples(keys)] == [1, 1, 0]


@pytest.mark.parametrize("unpack, mean", [(True, 280), (False, 20)])
def test_fill_values_are_neither_counted_nor_bad(cli, tmp_path, unpack, mean):
    stored = np.empty((3, 4, 4, 1), "f4")
    stored[:, ::2], stored[:, 1::2] = 17, 23
    stored[:, :2, 0, 0] = 1e20, np.nan
    steps = [{"standardize": {"mean": 1, "std": 2}}, {"fill_nan": 0}]
    spec = saved(tmp_path, **one_field(tmp_path, stored, unpack=unpack, normalize=steps))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["v"].attrs.update(_FillValue=1e20, add_offset=260)
    found = cli("stats", spec, "--json")["x"]
    assert (found["mean"], found["max"], found["not_finite"]) == ([mean], [mean + 3], [6])
    assert found["normalize"] == [{"standardize": {"mean": mean, "std": 3}}, steps[1]]
    report = cli("check", spec, "--deep", "--json")
    assert not report["bad_samples"]


def test_the_commands_take_npy_files_at_two_resolutions(cli, tmp_path):
    low, high = noise((2, 6, 6, 6), "f4"), noise((2, 12, 12, 12), "f4")
    np.save(tmp_path / "low.npy", low)
    np.save(tmp_path / "high.npy", np.asfortranarray(high))
    keys = cli("inspect", tmp_path / "low.npy", "--spec", "--json")
    assert keys["fields"] == {"x": {"axes": "cxyz"}} and "Fortran" in cli("inspect", tmp_path).out
    keys["fields"]["x"]["pad"] = 2
    keys["fields"]["high"] = {"file": tmp_path / "high.npy", "axes": "cxyz", "resolution": 2}
    splits = {"train": {"region": {"x": [0, 4]}}, "val": {"region": {"x": [4, 6]}}}
    spec = saved(tmp_path, **keys, crop=2, splits=splits, symmetry=ALL_48, tiles="cover")
    report = cli("check", spec, "--deep", "--json")
    shapes = {name: each["shape"][1:] for name, each in report["splits"]["val"]["batch"].items()}
    assert (shapes["x"], shapes["high"], shapes["origin"]) == ([2, 6, 6, 6], [2, 4, 4, 4], [3])
    assert report["warnings"] == []
    found = cli("stats", spec, "--json")
    np.testing.assert_allclose(found["x"]["mean"], low[:, :4].mean((1, 2, 3), "f8"))
    np.testing.assert_allclose(found["high"]["mean"], high[:, :8].mean((1, 2, 3), "f8"))
    pytest.importorskip("matplotlib")
    assert "Wrote" in cli("preview", spec, "-o", tmp_path / "p.png").out


def in_time(folder, stored, storage=None, **field):
    keys = one_field(folder, stored, storage, axes="ntxyc", frames=[0, 2], **field)
    keys["fields"]["next"] = {**keys["fields"]["x"], "frames": 3}
    return keys


def test_stats_count_each_frame_once_and_keep_a_tensor_a_tensor(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(field_reader, "_VALUES_PER_SUBVOLUME", 200)
    stored = noise((3, 9, 4, 4, 4), "f8") * np.arange(9).reshape(-1, 1, 1, 1)
    keys = in_time(tmp_path, stored, tensors=[0, 1, 2, 3])
    report = cli("stats", saved(tmp_path, **keys, region={"t": [1, 9]}), "--json")
    cells = stored[:, 1:].reshape(-1, 4)
    np.testing.assert_allclose(report["x"]["mean"], cells.mean(0))
    np.testing.assert_allclose(report["x"]["std"], cells.std(0))
    assert (
        report["next"] == report["x"]
        and "24 training frames" in cli("stats", tmp_path / "spec.yaml").out
    )
    mean = cells[:, [0, 3]].mean() * np.eye(2).ravel()
    step = report["x"]["normalize"][0]["standardize"]
    np.testing.assert_allclose(step["mean"], mean, 1e-5)
    np.testing.assert_allclose(step["std"], [np.sqrt(np.mean((cells - mean) ** 2))] * 4, 1e-5)


def test_a_deep_check_lists_the_windows_that_hold_a_bad_frame(cli, tmp_path):
    stored = noise((3, 10, 4, 4, 1), "f4")
    stored[1, 4, 0, 0] = np.nan
    keys = in_time(tmp_path, stored, {"chunks": (1, 1, 4, 4, 1), "fletcher32": True})
    damage_chunk(tmp_path / "a.h5", "v", 29)
    keys["files"] = [keys["files"], write(tmp_path / "short.h5", {"v": stored[:, :3]})]
    report = cli("check", saved(tmp_path, **keys), "--deep", "--json", code=1)
    assert [sample["index"] for sample in report["bad_samples"]] == [7 + 1, 7 + 3, 7 + 4, 20]
    assert all("row 1, frame 4: NaN" in bad["cause"] for bad in report["bad_samples"][:3])
    assert "row 2, frame 9: the chunk" in report["bad_samples"][3]["cause"]
    assert "3 of the 6 trajectories of train are left out" in report["warnings"][0]
    assert report["splits"]["train"]["batch"]["x"]["shape"][1:] == [2, 4, 4, 1]


@pytest.fixture
def figures(monkeypatch):
    figures = []
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    save = figure_class.savefig
    monkeypatch.setattr(
        figure_class, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k)
    )
    return figures


@pytest.mark.parametrize("axes", ["ncx", "ncxy", "ncxyz", "tcxy"])
def test_preview_shows_the_same_cells_as_stored_and_as_augmented(cli, tmp_path, figures, axes):
    space = axes[2:]
    stored = noise((2, 4, *[6] * len(space)), "f4")
    keys = one_field(tmp_path, stored, axes=axes, vectors=list(range(1, 1 + len(space))))
    keys["fields"]["x"]["frames"] = [0, 2] if "t" in axes else None
    symmetry = {key: space if space[1:] or key == "flip" else "" for key in ALL_48}
    cli("preview", saved(tmp_path, **keys, crop=4, symmetry=symmetry), "-o", tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    panels = figures[0].axes
    shown = [p.images[0].get_array() if p.images else p.lines[0].get_ydata() for p in panels]
    assert len(panels) == 6 and all(bool(p.collections) == (len(space) > 1) for p in panels)
    for before, after in zip(shown[:3], shown[3:], strict=True):
        assert sorted(before.ravel()) == sorted(after.ravel())


@pytest.mark.parametrize(
    "plane, cut",
    [(None, np.s_[3]), ("z=2", np.s_[:, :, 2]), ("Y = 0", np.s_[:, 0]), ("xy", np.s_[:, :, 7])],
)
def test_preview_shows_the_plane_asked_for_or_one_with_contrast(cli, tmp_path, figures, plane, cut):
    cube = noise((8, 8, 8), "f4") * 1e-9
    cube[3, :2, 7] = 5, 6
    keys = one_field(tmp_path, np.stack([0 * cube, cube])[None], axes="ncxyz")
    spec = saved(tmp_path, **keys, symmetry=ALL_48)
    cli("preview", spec, "-o", tmp_path / "p.png", *(["--plane", plane] if plane else []))
    shown = [panel.images[0].get_array() for panel in figures[0].axes]
    assert np.array_equal(shown[0].T, cube[cut])
    assert all(sorted(each.ravel()) == sorted(cube[cut].ravel()) for each in shown)
    for wrong, message in {"z=8": "Use 0 to 7", "xx": "is not a plane"}.items():
        assert message in cli("preview", spec, "--plane", wrong, code=1).err


def test_stats_cover_the_labels_of_the_training_split(cli, tmp_path):
    params, kinds, energy = noise((6, 2), "f8"), [2, 0, 2, 2, 0, 1], noise((6, 5), "f4", 1)
    stored = {"v": np.ones((6, 5, 3)), "params": params, "kind": kinds, "energy": energy}
    stored["halo"] = np.arange(6) + 2**60
    labels = {
        "params": {
            "dataset": "params",
            "normalize": ["log", {"standardize": {"mean": 1, "std": 2}}],
        },
        "kind": {"dataset": "kind", "classes": [0, 1, 2]},
        "halo": {"dataset": "halo"},
        "energy": {"dataset": "energy", "axes": "nt", "frames": 1},
    }
    fields = {"x": {"dataset": "v", "axes": "ntx", "frames": 0}}
    files, rows = write(tmp_path / "a.h5", stored), [1, 2, 3]
    spec = saved(tmp_path, files=files, fields=fields, labels=labels, select={"rows": rows})
    report, logs = cli("stats", spec, "--json"), np.log(params[rows])
    _, step = report["params"]["normalize"]
    np.testing.assert_allclose(
        list(step["standardize"].values()), [logs.mean(0), logs.std(0)], 1e-5
    )
    np.testing.assert_allclose(report["energy"]["std"], [energy[rows].std()], 1e-5)
    assert report["kind"]["class_counts"] == [1, 0, 2] and "normalize" not in report["kind"]
    assert "class_counts" not in report["halo"]
    assert "energy, over 15 training frames" in cli("stats", spec).out


@pytest.mark.parametrize(
    "slow, stage", [(CopyingWriter, "reading"), (TransformingWriter, "transforming")]
)
def test_bench_names_the_slowest_stage(cli, shards, tmp_path, monkeypatch, slow, stage):
    def delayed(kind, seconds):
        write = kind.write
        monkeypatch.setattr(kind, "write", lambda *a: time.sleep(seconds) or write(*a))

    delayed(TransformingWriter, 0.1)  # it reads too
    delayed(CopyingWriter, 0.1 * (slow is CopyingWriter))
    shards["fields"]["x"]["normalize"] = "asinh"
    report = cli("bench", saved(tmp_path, **shards), "--seconds", 0.01, "--device", "cpu", "--json")
    assert (report["limited_by"], len(report["stages"])) == (stage, 2)
    assert report["gb_per_second"] == pytest.approx(report["samples_per_second"] * 256 / 1e9)


def test_bench_counts_the_cores_that_fill_a_link(cli, tmp_path, monkeypatch):
    """Each sample sends 1 MB of int16, and costs 1 ms by a made-up clock."""
    path = write(tmp_path / "a.h5", {"v": np.ones((8, 500_000), "i2")})
    with h5py.File(path, "r+") as file:
        file["v"].attrs["scale_factor"] = 0.5
    spent, complete = [], Prefetcher.complete

    def counted(prefetcher, batch):
        complete(prefetcher, batch)
        spent.append(len(batch.draws.index) * 1e-3)

    monkeypatch.setattr(Prefetcher, "complete", counted)
    monkeypatch.setattr("time.process_time", lambda: sum(spent))
    spec = saved(tmp_path, files=path, fields={"x": {"dataset": "v", "axes": "nx"}})
    options = "--seconds", 0.01, "--device", "cpu"
    assert cli("bench", spec, *options, "--json")["cores_to_fill_link"] == pytest.approx(25, 1e-4)
    assert "link of 50 GB/s to a GPU, reading needs 50.0 cores" in " ".join(
        cli("bench", spec, *options, "--link", 50).out.split()
    )
