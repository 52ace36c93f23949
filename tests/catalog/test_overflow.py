"""No value arrives as infinity because a number type is too small for it."""

import numpy as np
import pytest
from support import ALL_48, close, loader_class, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec
from dali_cosmo._catalog.checks.overflow import safe_range
from dali_cosmo._catalog.saved import catalog_of
from dali_cosmo._spec.spec import schema_of

HALF = {"dtype": "float16"}
BY_CHANNEL = {"standardize": {"mean": [1e6, 0], "std": [1e2, 1e-2]}}


def with_one_value(folder, dtype, value, field, usual=1, **keys):
    """Four samples of two channels. The value is in the second channel of the third."""
    values = np.broadcast_to(np.reshape(usual, (-1, 1, 1)), (4, 2, 300, 300)).astype(dtype)
    values[2, 1, 7, 291] = value
    fields = {"f": {"dataset": "v", "axes": "ncxy", **field}}
    return Spec(files=write(folder / "a.h5", {"v": values}), fields=fields, **keys)


@pytest.mark.parametrize(
    "dtype, value, field, usual",
    [
        ("f4", 70_000, HALF, 1),
        ("f4", -65_520, {**HALF, "layout": "xyc"}, 1),
        ("u2", 65_535, HALF, 1),
        ("i4", 70_000, HALF, 1),
        ("i8", 70_000, HALF, 1),
        ("f8", 1e39, {}, 1),
        ("f8", 1e300, {"dtype": "float64", "normalize": {"scale": 1e10}}, 1),
        ("f2", 700, {**HALF, "normalize": {"scale": 100}}, 1),
        ("f4", 1e30, {"normalize": [{"scale": -1e10}, "asinh"]}, 1),
        ("f4", 700, {**HALF, "normalize": BY_CHANNEL}, [1e6, 1]),
        ("u2", 9000, {**HALF, "normalize": ["log1p", {"scale": 1e4}]}, 1),
        ("u2", 400, {**HALF, "normalize": {"yeo_johnson": 2}}, 1),
        ("u2", 400, {**HALF, "normalize": "divide_by_mean"}, 0),
    ],
)
def test_the_error_names_the_sample_before_its_batch(tmp_path, engine, dtype, value, field, usual):
    spec = with_one_value(tmp_path, dtype, value, field, usual)
    message, seen = f"a.h5: v, row 2: f has the value {value:g}".replace("+", "."), []
    with loader_class("torch")(spec, 1, train=False, **engine) as loader:  # noqa: SIM117
        with pytest.raises(DataError, match=message):
            seen.extend(int(batch["index"].cpu()) for batch in loader)
    assert seen == [0, 1]
    with pytest.raises(DataError, match=message):
        Samples(spec)[2]


def test_tensorflow_stops_too(tmp_path, engine):
    errors = pytest.importorskip("tensorflow").errors
    with pytest.raises(errors.OpError, match="row 2: f has the value 70000"):
        one_epoch("tensorflow", with_one_value(tmp_path, "f4", 70_000, HALF), 2, ["f"], **engine)


@pytest.mark.parametrize(
    "value, field, keys, expected",
    [
        (65_519, HALF, {}, 65_504),
        (np.inf, HALF, {}, np.inf),
        (1e30, {**HALF, "normalize": [{"scale": 1e10}, {"clip": [0, 9]}]}, {}, 9),
        (70_000, {**HALF, "channels": [0]}, {}, 1),
        (70_000, HALF, {"crop": {"y": 280}}, 1),  # DALI is sent whole rows
    ],
)
def test_what_fits_is_delivered(tmp_path, engine, value, field, keys, expected):
    spec = with_one_value(tmp_path, "f4", value, field, **keys)
    assert one_epoch("torch", spec, 2, ["f"], train=False, **engine)["f"].max() == expected


@pytest.mark.parametrize("dtype", ["f4", "f2", "i2", "i4"])
def test_a_component_may_overflow_under_some_symmetries_only(tmp_path, engine, dtype):
    values = np.zeros((2, 3, 2, 2, 2), dtype)
    values[1, 0] = 40
    steps = {"standardize": {"mean": [0, 30, 0], "std": 1e-3}}
    field = {"dataset": "v", "axes": "ncxyz", "vectors": [0, 1, 2], "normalize": steps, **HALF}
    spec = Spec(files=write(tmp_path / "a.h5", {"v": values}), fields={"f": field}, symmetry=ALL_48)
    out = one_epoch(
        "torch", spec.replace(epoch_size=128), 16, ["f"], skip_errors=1, shuffle=False, **engine
    )
    is_lost = (np.arange(128) % 2 == 1) & (
        out["symmetry"][:, 1, 0] == -1
    )  # -40 lies 70,000 stds out
    assert is_lost.any() and np.array_equal(~out["valid"], is_lost)
    turned = np.einsum("nij,nj...->ni...", out["symmetry"], values[out["index"]].astype("f8"))
    close(out["f"], (turned - np.reshape([0, 30, 0], (3, 1, 1, 1))) * 1000, 1e-3, 0.01)


@pytest.mark.parametrize(
    "dtype, field",
    [
        ("f4", {}),
        ("f4", {"normalize": ["log10", {"standardize": {"mean": 10, "std": 0.5}}], **HALF}),
        ("f4", {"normalize": {"rescale": {"src": [-250, 50], "dst": [-1, 1]}}}),
        ("f4", {"normalize": [{"clip": [-9, 9]}, {"scale": 100}], **HALF}),
        ("u2", {"normalize": "log1p", **HALF}),
        ("u2", {"normalize": "divide_by_mean"}),
        ("i2", HALF),
    ],
)
def test_fields_that_always_fit_are_not_watched(tmp_path, dtype, field):
    path = write(tmp_path / "a.h5", {"v": noise((2, 4), dtype)})
    schema = schema_of({"files": path, "fields": {"f": {"dataset": "v", "axes": "nx", **field}}})
    assert safe_range(catalog_of(schema, "train").fields["f"]) is None
