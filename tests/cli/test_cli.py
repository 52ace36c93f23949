"""What the subcommands of `dali-cosmo` share: help, errors, and working one after another."""

import numpy as np
import pytest
from support import ALL_48, noise, python_command, run, save_spec

MAIN_WITHOUT_MODULES = """
    import sys
    blocked_modules = sys.argv.pop().split()
    sys.modules.update(dict.fromkeys(blocked_modules))
    from dali_cosmo._cli.app import main
    main()
"""


@pytest.mark.parametrize("command", ["inspect", "check", "stats", "preview", "bench", "demo"])
def test_each_command_has_help(command):
    program = python_command("from dali_cosmo._cli.app import main; main()", command, "--help")
    assert "Usage: " in run(program).stdout


@pytest.mark.slow
def test_help_needs_no_heavy_library():
    program = python_command(MAIN_WITHOUT_MODULES, "--help", "nvidia llvmlite h5py pydantic")
    assert "preview" in run(program).stdout


@pytest.mark.slow
def test_the_demo_needs_no_framework():
    program = python_command(MAIN_WITHOUT_MODULES, "demo", "torch tensorflow matplotlib")
    printed = run(program).stdout
    assert "equal to h5py" in printed
    assert "samples/s" in printed


def test_errors_go_to_stderr_without_a_traceback(cli, shards, tmp_path):
    (tmp_path / "rec1.h5").write_text("")
    printed = cli("inspect", tmp_path, code=1)
    assert "cube" in printed.out
    assert printed.err.startswith("Error: ")
    assert "is empty" in printed.err

    for command in ("check", "stats", "bench"):
        assert cli(command, tmp_path / "no.yaml", code=1).err.count("\n") == 1
    assert "inspect --spec" in cli("check", tmp_path / "rec0.h5", code=1).err


def test_the_commands_take_npy_files_at_two_resolutions(cli, tmp_path):
    low = noise((2, 6, 6, 6), "f4")
    high = noise((2, 12, 12, 12), "f4")
    np.save(tmp_path / "low.npy", low)
    np.save(tmp_path / "high.npy", np.asfortranarray(high))

    assert "Fortran" in cli("inspect", tmp_path).out
    spec = cli("inspect", tmp_path / "low.npy", "--spec", "--json")
    assert spec["fields"] == {"x": {"axes": "cxyz"}}

    spec["fields"]["x"]["pad"] = 2
    spec["fields"]["high"] = {"file": tmp_path / "high.npy", "axes": "cxyz", "resolution": 2}
    splits = {"train": {"region": {"x": [0, 4]}}, "val": {"region": {"x": [4, 6]}}}
    spec_path = save_spec(tmp_path, **spec, crop=2, splits=splits, symmetry=ALL_48, tiles="cover")
    report = cli("check", spec_path, "--deep", "--json")
    batch = report["splits"]["val"]["batch"]
    assert batch["x"]["shape"][1:] == [2, 6, 6, 6]
    assert batch["high"]["shape"][1:] == [2, 4, 4, 4]
    assert batch["origin"]["shape"][1:] == [3]
    assert report["warnings"] == []

    stats = cli("stats", spec_path, "--json")
    np.testing.assert_allclose(stats["x"]["mean"], low[:, :4].mean((1, 2, 3), "f8"))
    np.testing.assert_allclose(stats["high"]["mean"], high[:, :8].mean((1, 2, 3), "f8"))

    pytest.importorskip("matplotlib")
    assert "Wrote" in cli("preview", spec_path, "-o", tmp_path / "p.png").out
