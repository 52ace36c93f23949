"""No value arrives as infinity because a number type is too small for it."""

import re

import numpy as np
import pytest
from support import ALL_48, close, loader_class, noise, one_epoch, write

from dali_cosmo import DataError, Samples, Spec
from dali_cosmo._catalog.checks.overflow import compute_safe_range
from dali_cosmo._catalog.saved import get_catalog
from dali_cosmo._spec.spec import schema_of

HALF = {"dtype": "float16"}
BY_CHANNEL = {"standardize": {"mean": [1e6, 0], "std": [1e2, 1e-2]}}


def write_with_outlier(folder, dtype, outlier, field, usual=1, **keys):
    """Write four samples of two channels. The outlier is in the second channel of the third.

    `usual` is the value of all other cells, or a list with that of each channel.
    """
    usual_by_channel = np.reshape(usual, (-1, 1, 1))
    values = np.broadcast_to(usual_by_channel, (4, 2, 300, 300)).astype(dtype)
    values[2, 1, 7, 291] = outlier
    fields = {"f": {"dataset": "v", "axes": "ncxy", **field}}
    return Spec(files=write(folder / "a.h5", {"v": values}), fields=fields, **keys)


@pytest.mark.parametrize(
    ("dtype", "outlier", "field", "usual"),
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
def test_the_error_names_the_sample_before_its_batch(
    tmp_path, engine, dtype, outlier, field, usual
):
    spec = write_with_outlier(tmp_path, dtype, outlier, field, usual)
    message = re.escape(f"a.h5: v, row 2: f has the value {outlier:g}")
    delivered = []
    with (
        loader_class("torch")(spec, 1, train=False, **engine) as loader,
        pytest.raises(DataError, match=message),
    ):
        for batch in loader:
            delivered.append(int(batch["index"].cpu()))
    assert delivered == [0, 1]
    with pytest.raises(DataError, match=message):
        Samples(spec)[2]


def test_tensorflow_stops_too(tmp_path, engine):
    errors = pytest.importorskip("tensorflow").errors
    spec = write_with_outlier(tmp_path, "f4", 70_000, HALF)
    with pytest.raises(errors.OpError, match="row 2: f has the value 70000"):
        one_epoch("tensorflow", spec, 2, ["f"], **engine)


@pytest.mark.parametrize(
    ("outlier", "field", "keys", "expected_maximum"),
    [
        (65_519, HALF, {}, 65_504),
        (np.inf, HALF, {}, np.inf),
        (1e30, {**HALF, "normalize": [{"scale": 1e10}, {"clip": [0, 9]}]}, {}, 9),
        (70_000, {**HALF, "channels": [0]}, {}, 1),
        (70_000, HALF, {"crop": {"y": 280}}, 1),  # DALI is sent whole rows
    ],
)
def test_what_fits_is_delivered(tmp_path, engine, outlier, field, keys, expected_maximum):
    spec = write_with_outlier(tmp_path, "f4", outlier, field, **keys)
    epoch = one_epoch("torch", spec, 2, ["f"], train=False, **engine)
    assert epoch["f"].max() == expected_maximum


@pytest.mark.parametrize("dtype", ["f4", "f2", "i2", "i4"])
def test_a_component_may_overflow_under_some_symmetries_only(tmp_path, engine, dtype):
    values = np.zeros((2, 3, 2, 2, 2), dtype)
    values[1, 0] = 40
    means = [0, 30, 0]
    steps = {"standardize": {"mean": means, "std": 1e-3}}
    field = {"dataset": "v", "axes": "ncxyz", "vectors": [0, 1, 2], "normalize": steps, **HALF}
    path = write(tmp_path / "a.h5", {"v": values})
    spec = Spec(files=path, fields={"f": field}, symmetry=ALL_48, epoch_size=128)
    epoch = one_epoch("torch", spec, 16, ["f"], skip_errors=1, shuffle=False, **engine)

    # As the second component, -40 lies 70,000 standard deviations from the mean.
    is_second_sample = np.arange(128) % 2 == 1
    makes_x_minus_y = epoch["symmetry"][:, 1, 0] == -1
    overflows = is_second_sample & makes_x_minus_y
    assert overflows.any()
    assert np.array_equal(~epoch["valid"], overflows)

    stored = values[epoch["index"]].astype("f8")
    vectors = np.einsum("nij,nj...->ni...", epoch["symmetry"], stored)
    expected = (vectors - np.reshape(means, (3, 1, 1, 1))) * 1000
    close(epoch["f"], expected, rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "field"),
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
    assert compute_safe_range(get_catalog(schema, "train").fields["f"]) is None
