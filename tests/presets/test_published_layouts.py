"""PDEBench's three layouts and ERA5's, each from a spec alone."""

import h5py
import numpy as np
import reference
from support import close, noise, one_epoch, write

from dali_cosmo import Samples, Spec


def load_spec(folder, text):
    (folder / "spec.yaml").write_text(text)
    return Spec.load(folder / "spec.yaml")


def test_pdebench_with_a_dataset_for_each_quantity(tmp_path, framework, engine):
    names = ["density", "pressure", "Vx", "Vy"]
    datasets = {name: noise((3, 21, 16, 16), "f4", seed) for seed, name in enumerate(names)}
    with h5py.File(write(tmp_path / "cfd.h5", datasets), "r+") as file:
        file.attrs.update(eta=0.01, zeta=0.1)
    stored = np.stack(list(datasets.values()), axis=2)  # (n, t, c, x, y)
    spec = load_spec(
        tmp_path,
        """
        files: cfd.h5
        fields:
          past: &past
            dataset: [density, pressure, Vx, Vy]
            axes: ntxy
            layout: xytc
            vectors: [[2, 3]]
            frames: [0, 10]
          next: {<<: *past, frames: [10, 11]}
        labels:
          viscosity: {attribute: [eta, zeta]}
        symmetry: {flip: xy, permute: xy}
        """,
    )
    windows_per_run = 11
    epoch = one_epoch(framework, spec, 11, ["past", "next", "viscosity"], **engine)
    assert sorted(epoch["index"]) == list(range(3 * windows_per_run))
    close(epoch["viscosity"], np.tile([0.01, 0.1], (3 * windows_per_run, 1)))
    for row, index in enumerate(epoch["index"]):
        run, first_frame = divmod(index, windows_per_run)
        window = stored[run, first_frame : first_frame + 11]
        expected = [
            reference.apply_symmetry(frame, epoch["symmetry"][row], [[2, 3]]) for frame in window
        ]
        delivered = np.concatenate([epoch["past"][row], epoch["next"][row]], axis=2)
        assert np.array_equal(delivered, np.einsum("tcxy->xytc", expected))


def test_pdebench_with_a_group_for_each_run(tmp_path, framework, engine):
    runs = [noise((101, 16, 16, 2), "f4", seed) for seed in range(3)]
    times = np.linspace(0, 5, 101, dtype="f4")
    with h5py.File(tmp_path / "reaction.h5", "w") as file:
        for run, values in enumerate(runs):
            file.create_dataset(f"{run:04d}/data", data=values, compression="lzf")
            file[f"{run:04d}/grid/t"] = times
    spec = load_spec(
        tmp_path,
        """
        files: reaction.h5
        match: (?P<run>[0-9]+)
        fields:
          past: {dataset: "{run}/data", axes: txyc, frames: [0, 10]}
          next: {dataset: "{run}/data", axes: txyc, frames: 10}
        labels:
          time: {dataset: "{run}/grid/t", axes: t, frames: 10}
          run: {capture: run}
        """,
    )
    windows_per_run = 91
    epoch = one_epoch(framework, spec, 13, ["past", "next", "time", "run"], **engine)
    assert sorted(epoch["index"]) == list(range(3 * windows_per_run))
    for row, index in enumerate(epoch["index"]):
        run, first_frame = divmod(index, windows_per_run)
        next_frame = first_frame + 10
        assert np.array_equal(epoch["past"][row], runs[run][first_frame:next_frame])
        assert np.array_equal(epoch["next"][row], runs[run][next_frame])
        assert epoch["time"][row] == times[next_frame]
        assert epoch["run"][row] == run


def test_pdebench_with_a_static_force(tmp_path, framework, engine):
    velocity = noise((4, 30, 32, 32, 2), "f4")
    force = noise((4, 32, 32, 2), "f4", seed=1)
    datasets = {"velocity": velocity, "force": force}
    write(tmp_path / "ns.h5", datasets, shuffle=True, compression="lzf")
    spec = load_spec(
        tmp_path,
        """
        files: ns.h5
        fields:
          past: {dataset: velocity, axes: ntxyc, vectors: [[0, 1]], frames: [0, 2]}
          force: {dataset: force, axes: nxyc, vectors: [[0, 1]]}
        region: {t: [10, 30, 5]}
        crop: 12
        symmetry: {flip: xy, permute: xy}
        """,
    )
    windows_per_run = 3
    epoch = one_epoch(framework, spec, 8, ["past", "force"], **engine)
    assert np.bincount(epoch["index"]).tolist() == [4] * 12

    def augment(vectors, row):
        """Crop an (x, y, c) array, and apply the symmetry, as was drawn for a row."""
        crop = reference.cut(vectors.transpose(2, 0, 1), epoch["origin"][row], (12, 12))
        return reference.apply_symmetry(crop, epoch["symmetry"][row], [[0, 1]]).transpose(1, 2, 0)

    for row, index in enumerate(epoch["index"]):
        run, window = divmod(index, windows_per_run)
        first_frame = 10 + 5 * window
        past = [augment(velocity[run, frame], row) for frame in (first_frame, first_frame + 5)]
        assert np.array_equal(epoch["past"][row], past)
        assert np.array_equal(epoch["force"][row], augment(force[run], row))


def test_era5(tmp_path, framework, engine):
    frame_pairs = []
    for year, length in {2015: 6, 2016: 7}.items():  # the second is a leap year
        values = noise((length, 21, 19, 36), "f4", seed=length)
        write(tmp_path / f"{year}.h5", {"fields": values})
        frame_pairs += [values[first : first + 2] for first in range(length - 1)]
    mean, std = noise((2, 1, 21, 1, 1), "f4")
    step = {"standardize": {"mean": mean.ravel()[:20].tolist(), "std": std.ravel()[:20].tolist()}}
    field = {"dataset": "fields", "axes": "tcyx", "channels": range(20), "normalize": [step]}
    spec = Spec(
        files=tmp_path / "20*.h5",
        fields={"now": {**field, "frames": 0}, "next": {**field, "frames": 1}},
        region={"y": [0, 18]},
        crop={"x": 36},
        periodic="x",
    )
    epoch = one_epoch(framework, spec, 11, ["now", "next"], **engine)
    shifts = epoch["origin"][:, 0]
    assert sorted(epoch["index"]) == list(range(11))
    assert shifts.any()
    for row, index in enumerate(epoch["index"]):
        standardized = (frame_pairs[index].astype("f8") - mean) / std
        expected = np.roll(standardized, -shifts[row], axis=-1)[:, :20, :18]
        close(np.stack([epoch["now"][row], epoch["next"][row]]), expected, rtol=1e-5, atol=1e-5)


def test_era5_as_one_virtual_dataset(tmp_path):
    years = noise((3, 5, 2, 4, 6), "f4")
    orography = noise((4, 6), "f4")
    layout = h5py.VirtualLayout(years.shape, "f4")
    for year, values in enumerate(years):
        path = write(tmp_path / f"{year}.h5", {"f": values})
        layout[year] = h5py.VirtualSource(path, "f", values.shape)
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("fields", layout)
        file["orography"] = orography

    datasets = [{"dataset": "orography", "axes": "yx"}, "fields"]
    field = {"dataset": datasets, "axes": "ntcyx", "frames": [0, 4, 2]}
    samples = Samples(Spec(files=tmp_path / "all.h5", fields={"x": field}))
    assert len(samples) == 9
    for index, sample in enumerate(samples):
        year, first_frame = divmod(index, 3)
        assert np.array_equal(sample["x"][:, 1:], years[year, [first_frame, first_frame + 2]])
        assert (sample["x"][:, 0] == orography).all()
