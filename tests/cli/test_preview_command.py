"""The pictures that `dali-cosmo preview` draws."""

import numpy as np
import pytest
from cli_support import one_field_spec
from support import ALL_48, noise, save_spec


@pytest.fixture
def figures(monkeypatch):
    """A list that gets each matplotlib figure that is saved."""
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    savefig = figure_class.savefig
    saved_figures = []

    def record_and_save(figure, *args, **kwargs):
        saved_figures.append(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(figure_class, "savefig", record_and_save)
    return saved_figures


def plotted_values(panel):
    """The values of a panel's image, or of its curve."""
    if panel.images:
        return panel.images[0].get_array()
    return panel.lines[0].get_ydata()


@pytest.mark.parametrize("axes", ["ncx", "ncxy", "ncxyz", "tcxy"])
def test_it_shows_the_same_cells_as_stored_and_as_augmented(cli, tmp_path, figures, axes):
    space = axes[2:]
    rank = len(space)
    values = noise((2, 4) + (6,) * rank, "f4")
    frames = [0, 2] if "t" in axes else None
    vector = list(range(1, 1 + rank))
    spec = one_field_spec(tmp_path, values, axes=axes, vectors=vector, frames=frames)
    symmetry = {"flip": space, "permute": space if rank > 1 else ""}

    cli("preview", save_spec(tmp_path, **spec, crop=4, symmetry=symmetry), "-o", tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    panels = figures[0].axes
    assert len(panels) == 6
    for panel in panels:
        has_arrows = bool(panel.collections)
        assert has_arrows == (rank > 1)
    for stored, augmented in zip(panels[:3], panels[3:], strict=True):
        assert sorted(plotted_values(stored).ravel()) == sorted(plotted_values(augmented).ravel())


@pytest.fixture
def cube():
    """A cube that is nearly blank, but for two cells in the planes x = 3 and z = 7."""
    values = noise((8, 8, 8), "f4") * 1e-9
    values[3, :2, 7] = [5, 6]
    return values


@pytest.fixture
def cube_spec_path(tmp_path, cube):
    """A spec for one sample, whose first channel is 0 and whose second is the cube."""
    sample = np.stack([np.zeros_like(cube), cube])
    return save_spec(
        tmp_path, **one_field_spec(tmp_path, sample[None], axes="ncxyz"), symmetry=ALL_48
    )


@pytest.mark.parametrize(
    "flags, selection",
    [
        ([], np.s_[3]),
        (["--plane", "z=2"], np.s_[:, :, 2]),
        (["--plane", "Y = 0"], np.s_[:, 0]),
        (["--plane", "xy"], np.s_[:, :, 7]),
    ],
)
def test_it_shows_the_plane_asked_for_or_one_with_contrast(
    cli, tmp_path, figures, cube, cube_spec_path, flags, selection
):
    cli("preview", cube_spec_path, "-o", tmp_path / "p.png", *flags)
    images = [plotted_values(panel) for panel in figures[0].axes]
    assert np.array_equal(images[0].T, cube[selection])
    for image in images:
        assert sorted(image.ravel()) == sorted(cube[selection].ravel())


@pytest.mark.parametrize("plane, message", [("z=8", "Use 0 to 7"), ("xx", "is not a plane")])
def test_a_wrong_plane_is_an_error(cli, cube_spec_path, plane, message):
    pytest.importorskip("matplotlib")
    assert message in cli("preview", cube_spec_path, "--plane", plane, code=1).err
