"""The `Spec` object, and specs that cannot work on their files."""

import pickle

import numpy as np
import pytest
from support import python_command, run, write

from dali_cosmo import DataError, Samples, Spec, SpecError

FIELD = {"dataset": "v", "axes": "nxyzc"}


def test_captures_are_only_text(tmp_path):
    name = "{0.__class__}{g}\\1"
    spec = Spec(
        files=write(tmp_path / "a.h5", {f"{name}/v": [1.0, 2.0]}),
        match="(?P<g>[^/]+)",
        fields={"x": {"dataset": "{g}/v", "axes": "x"}},
    )
    assert Samples(spec).locate(0).dataset == f"{name}/v"


def test_a_spec_is_immutable():
    steps = [{"scale": 2}]
    spec = Spec(files="a.h5", fields={"x": {**FIELD, "normalize": steps}}, crop=2)
    steps.clear()
    assert spec.to_dict()["fields"]["x"]["normalize"] == [{"scale": 2}]
    with pytest.raises(AttributeError, match="replace"):
        spec.crop = 3
    assert spec.replace(crop=3) != spec
    assert spec.replace(crop=None).replace(crop=2) == spec


def test_a_spec_survives_saving_pickling_and_moving_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Without quotes, YAML 1.1 would misread the field's name, and 1.2 the dataset's.
    fields = {"no": {"dataset": "1e3", "axes": "x", "normalize": [{"scale": 1e-20}]}}
    spec = Spec(files=write("a.h5", {"1e3": np.ones(4)}), fields=fields, crop=2)
    spec.save("spec.yaml")
    monkeypatch.chdir("/")
    assert Spec.load(tmp_path / "spec.yaml") == spec
    assert pickle.loads(pickle.dumps(spec)) == spec
    moved = tmp_path.rename(tmp_path.with_name("moved"))
    assert Samples(moved / "spec.yaml")[0]["no"][0] == np.float32(1e-20)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"fields": {"x": {**FIELD, "axes": "nxyz"}}},
            r"x.axes: 'nxyz' .*\(3, 4, 5, 6, 2\).* Give",
        ),
        (
            {"fields": {"x": FIELD, "w": {**FIELD, "dataset": "wider"}}},
            "fields.w.dataset: .*7 cells on z.* 6 cells.*check `axes`",
        ),
        ({"symmetry": {"permute": "xy"}}, "symmetry.permute: 'xy' .*4 cells.*5 cells.*Crop"),
        (
            {"symmetry": {"permute": "xz"}, "region": {"z": [0, 6, 2]}, "crop": 3},
            "symmetry.permute: .*step 1.*step 2",
        ),
        ({"region": {"z": [2, 7]}}, r"region.z: \[2, 7\] .*6 cells.*Keep"),
        ({"region": {"z": 6}}, "region.z: 6 reaches past"),
        ({"crop": 5}, "crop: 5 does not fit on x, which has 4 cells. Crop to 4"),
        ({"periodic": "z", "region": {"z": [0, 4]}}, "periodic: z .*Drop one"),
        ({"labels": {"y": {"dataset": "short"}}}, r"labels.y.dataset: .*\(2,\).*3 samples.*needs"),
        ({"labels": {"y": {"dataset": "y", "keep": [5, 6]}}}, "labels.y.keep: .*1 to 3. Widen"),
        ({"labels": {"y": {"dataset": "y", "classes": [1, 2]}}}, "y.classes: .*value 3.*Add it"),
        ({"labels": {"y": {"dataset": "y", "bin": {"width": 1, "origin": 2}}}}, "y.bin: .*value 1"),
        ({"labels": {"y": {"capture": "n"}}}, "labels.y.capture: `files` has no capture"),
        ({"fields": {"x": {**FIELD, "channels": [2]}}}, r"x.channels: \[2\] .*Use 0 to 1"),
        ({"fields": {"x": {**FIELD, "layout": "xyz"}}}, "x.layout: 'xyz' has no c"),
        ({"fields": {"x": {**FIELD, "vectors": [0, 1, 2]}}}, "x.vectors: .*2 delivered channels"),
        ({"fields": {"x": {**FIELD, "normalize": {"scale": [1, 2, 3]}}}}, "x.normalize: .*3 chan"),
        ({"fields": {"x": {**FIELD, "normalize": "log", "dtype": "int32"}}}, "x.dtype: int32"),
        ({"select": {"first": 4}}, "select.first: asks for 4, but there are 3"),
        ({"splits": {"val": {"fraction": 0.5, "by": "file"}}}, "splits: .*nothing for train"),
        ({"splits": {"val": {}}}, "split: the spec has no 'train'"),
    ],
)
def test_what_cannot_work_is_refused_with_key_value_and_remedy(tmp_path, keys, message):
    datasets = {
        "v": np.ones((3, 4, 5, 6, 2)),
        "wider": np.ones((3, 4, 5, 7, 2)),
        "y": [1, 2, 3],
        "short": [1, 2],
    }
    path = write(tmp_path / "a.h5", datasets)
    with pytest.raises(SpecError, match=message):
        Samples({"files": path, "fields": {"x": FIELD}, **keys})


def test_missing_things_get_a_suggestion(shards, tmp_path):
    with pytest.raises(DataError, match="rec01.h5: no such file.*Did you mean 'rec"):
        Samples({**shards, "files": tmp_path / "rec01.h5"})
    with pytest.raises(DataError, match="rec0.h5: has no 'Cubes'. Did you mean 'cube'"):
        Samples({**shards, "fields": {"x": {"dataset": "Cubes", "axes": "nxyz"}}})


def test_dividing_by_the_mean_has_no_inverse():
    spec = Spec(files="a.h5", fields={"x": {**FIELD, "normalize": "divide_by_mean"}})
    with pytest.raises(SpecError, match="divide_by_mean cannot be undone"):
        spec.invert("x", np.ones(3))


def test_importing_the_package_loads_no_framework():
    program = """
        import sys
        from dali_cosmo import *
        print([name for name in ("torch", "tensorflow", "jax") if name in sys.modules])
    """
    assert run(python_command(program)).stdout == "[]\n"
