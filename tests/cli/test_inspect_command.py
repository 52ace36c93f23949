"""The listing that `dali-cosmo inspect` prints."""

import h5py
import numpy as np
import pytest

NAME_WITH_MARKUP = "[bold]a[/]\x1b[2J:smile:"


@pytest.fixture
def folder(tmp_path):
    """Two files, each with six numbered films, an oddly named dataset and some text."""
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for size in (0.5, 1):
                for camera in range(3):
                    file[f"s_{size}/cam{camera:02d}"] = np.ones((3 + number, 4))
            file.create_dataset(NAME_WITH_MARKUP, data=np.ones(9), compression="lzf")
            file.create_dataset("text", data=[b"a"], compression="lzf")
    return tmp_path


def test_the_table_folds_groups_and_files_and_prints_names_as_they_are(cli, folder):
    lines = [" ".join(line.split()) for line in cli("inspect", folder).out.splitlines()]
    assert lines[0].endswith("0.h5 and 1 file like it")
    escaped_name = r"[bold]a[/]\x1b[2J:smile:"
    assert f"{escaped_name} (9,) float64 (9,) lzf chunked: lzf decoded by the loader" in lines
    assert any(line.startswith("s_*/cam* (6 alike) (3..4, 4) float64") for line in lines)
    assert any(line.startswith("text") and "holds strings" in line for line in lines)


def test_json_gives_every_folded_path(cli, folder):
    [kind] = cli("inspect", folder / "0.h5", "--json")
    _, films, text = kind["datasets"]
    assert (films["name"], len(films["paths"]), films["read_path"]) == ("s_*/cam*", 6, "contiguous")
    assert (text["name"], len(text["paths"]), text["read_path"]) == ("text", 1, "none")
