"""What someone sees who explores the package at a Python prompt."""

import copy
import importlib.metadata
import json
import pydoc
import re
import subprocess
import sys

import pytest
from support import ROOT, loader_class, python_command, run

import dali_cosmo
from dali_cosmo import Samples, Spec, SpecError
from dali_cosmo._loader.api.options import Keywords, Options
from dali_cosmo._spec import keys, schema, step_parsing


def test_a_spec_as_a_dict_is_a_plain_copy_that_gives_the_same_spec(shards):
    shards["fields"]["x"] |= {"dataset": [{"dataset": "cube"}], "normalize": {"scale": [2]}}
    spec = Spec(**shards, crop=2, splits={"val": {"fraction": 0.5}})
    keys = spec.to_dict()
    assert Spec(**json.loads(json.dumps(keys))) == spec
    assert keys["crop"] == 2
    keys["fields"]["x"]["normalize"][0]["scale"][0] = 3
    keys["fields"]["x"]["dataset"][0]["dataset"] = "other"
    assert spec == Spec(**shards, crop=2, splits={"val": {"fraction": 0.5}}) != Spec(**keys)


def test_a_loader_and_its_copy_tell_what_they_hold(shards, framework):
    loader = loader_class(framework)(shards, 2, outputs=["x", "y"], device="cpu")
    twin = copy.copy(loader)
    assert twin.spec == loader.spec == Spec(**shards)
    assert twin.batch_size == loader.batch_size == 2
    assert "first use" in repr(twin)
    assert len(twin) == 6
    loader.close()
    assert {repr(loader), repr(twin)} == {
        f"<dali_cosmo.{framework}.Loader of 'train': 13 samples, 6 batches of 2, shard 0 of 1, on "
        "cpu; x float32[4, 4, 4], y float32[]>"
    }


def test_a_subclass_may_set_spec_and_batch_size(shards):
    class Subclass(loader_class("torch")):
        def __init__(self, spec):
            self.spec = "mine"
            self.batch_size = 2
            super().__init__(spec, self.batch_size)

    loader = Subclass(shards)
    assert loader.spec == "mine"
    assert len(loader) == 6


def test_the_reprs_of_samples_and_specs(shards):
    expected = "<dali_cosmo.Samples of 'train': 13 samples; x float32[4, 4, 4], y float32[]>"
    assert repr(Samples({**shards, "crop": 2})) == expected
    assert eval(repr(Spec(**shards))) == Spec(**shards)
    many = Spec(**{**shards, "files": [f"/{number}.h5" for number in range(1000)]})
    assert "files=['/0.h5', '... 998 more ...', '/999.h5']" in repr(many)


def test_the_version_is_the_same_everywhere():
    command = python_command("from dali_cosmo._cli.app import main; main()", "--version")
    assert run(command).stdout == f"dali-cosmo {dali_cosmo.__version__}\n"
    assert importlib.metadata.version("dali-cosmo") == dali_cosmo.__version__


def test_help_lists_every_key_and_step():
    models = schema.Schema, schema.Split, schema.Select, schema.SymmetryKeys
    models += keys.FieldKeys, keys.LabelKeys, keys.Bin
    names = set(step_parsing.STEP_NAMES).union(*(model.model_fields for model in models))
    assert names <= set(re.findall(r"\w+", pydoc.render_doc(Spec)))


def test_help_lists_every_option_with_its_default(framework):
    text = pydoc.render_doc(loader_class(framework))
    assert {"batch_size", *Keywords.__annotations__} == set(Options.model_fields)
    for name in Keywords.__annotations__:
        assert f"{name}={Options.model_fields[name].default!r}".replace("'", '"') in text


@pytest.mark.parametrize(
    "option, instead",
    [("num_workers", "threads"), ("pin_memory", "device"), ("drop_last", "train")],
)
def test_a_dataloaders_option_names_ours(shards, option, instead):
    with pytest.raises(SpecError, match=f"^{option}: is an option of PyTorch's .*`{instead}`"):
        loader_class("torch")(shards, 2, **{option: 1})


def test_values_that_work_pass_mypy_and_others_do_not(tmp_path):
    (tmp_path / "user.py").write_text("""
from pathlib import Path
import numpy as np
import torch
from dali_cosmo import Spec, __version__
from dali_cosmo.torch import Loader

loader = Loader(Path("a"), 2, shuffle=True, device=torch.device("cpu"), seed=np.int64(1))
spec: Spec = Loader(loader.spec.to_dict(), loader.batch_size, cache=Path(__version__)).spec
Loader(spec, 2, shuffle="yes")  # type: ignore[arg-type]
Loader(spec, 2, device=1.5)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
