"""What can be known of the GPU graph without a GPU."""

import h5py
import pytest
from nvidia.dali import ops
from support import ALL_48, noise, write

from dali_cosmo import Samples, SpecError
from dali_cosmo._loader.assembly import Assembly, choose_engine
from dali_cosmo._loader.options import Options

STEPS = ["log", "log1p", "asinh", "divide_by_mean", {"scale": [1, 2, 3]}, {"yeo_johnson": 0.5}]


def operators(pipeline):
    return {(op._op.schema.Name(), op._op.device) for op in pipeline._ops}


@pytest.mark.parametrize("as_records", [False, True], ids=["callback", "records"])
@pytest.mark.parametrize("engine", ["dali", "fused"])
@pytest.mark.parametrize("dtype", ["u2", "f2", "f8"])
def test_it_serialises_and_every_operator_has_a_gpu_version(tmp_path, as_records, engine, dtype):
    field = {"dataset": "v", "axes": "nxyzc"}
    spec = {
        "files": write(tmp_path / "a.h5", {"v": noise((2, 8, 8, 8, 3), dtype), "y": [1, 2]}),
        "fields": {
            "x": {**field, "layout": "cxyz", "vectors": [0, 1, 2], "normalize": STEPS},
            "half": {**field, "channels": [1], "layout": "xyz", "dtype": "float16"},
            "mask": {**field, "dtype": "int32"},
        },
        "labels": {"y": {"dataset": "y"}},
        "crop": 7,
        "symmetry": ALL_48,
    }
    options = {"engine": engine, "device": "cpu", "outputs": ["x", "half", "mask", "y", "valid"]}
    assembly = Assembly(spec, 2, options, as_records=as_records)
    graph = assembly.graph._replace(gpu=0)
    pipeline = graph.with_records(assembly.records) if as_records else graph.with_callback(dict)
    pipeline._device_id = None  # or DALI would look for the driver
    assert pipeline.serialize()
    assert {output.device for output in pipeline._graph_outputs} == {"gpu"}
    on_gpu = {name for name, device in operators(pipeline) if device == "gpu"}
    assert on_gpu <= ops.gpu_ops()
    if engine == "dali":
        assert on_gpu >= {"_TensorSubscript", "Flip", "Transpose", "Cast", "_ArithmeticGenericOp"}
    assembly.close()


@pytest.mark.parametrize(
    "shape, batch_size, failing",
    [
        ((12, 128, 128, 128), 8, None),
        ((5, 64, 64, 64), 256, None),
        ((1, 32, 32), 64, None),
        ((1, 32, 32), 65, "transpose"),
        ((128, 512, 8, 8), 1, "flip"),
        ((4, 512, 512, 512), 8, "arithmetic"),
    ],
)
def test_sizes_that_dalis_gpu_kernels_cannot_launch(tmp_path, shape, batch_size, failing):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", shape, "f4")
    field = {"dataset": "v", "axes": "cxyz"[: len(shape)], "normalize": "log1p"}
    spec = {"files": tmp_path / "a.h5", "fields": {"x": field}, "symmetry": {"flip": "xy"}}
    catalog = Samples(spec)._catalog
    chosen = choose_engine(catalog, Options(batch_size=batch_size), gpu=0)
    assert chosen == ("fused" if failing else "dali")
    if failing:
        with pytest.raises(SpecError, match=f"DALI's {failing} fails"):
            choose_engine(catalog, Options(batch_size=batch_size, engine="dali"), gpu=0)
