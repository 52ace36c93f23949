"""Virtual datasets: plain ones are read from their sources, and a lost source is an error."""

import h5py
import numpy as np
import pytest
from support import (
    ALL_48,
    assert_reads,
    damage_chunk,
    describe_stored,
    noise,
    one_epoch,
    python_command,
    read_hyperslab,
    reader_of,
    run,
    write,
)

from dali_cosmo import DataError, Samples
from dali_cosmo._storage.failures import Unreadable
from dali_cosmo.torch import Loader

VALUES = noise((8, 10, 9), "i4") % 1000
S = np.s_

# Each case: its read path, then its mappings as (place in the virtual dataset, source's cells).
LAYOUTS = {
    "a source for each row": ("virtual", [(row, row) for row in range(8)]),
    "rows, with a gap": ("virtual", [(S[:3], S[5:]), (S[5:], S[:3])]),
    "hyperslabs": ("virtual", [(S[:, :4, :5], S[:, 6:, 4:]), (S[1:, 4:, 2:], S[:7, :6, :7])]),
    "from every other cell": ("virtual", [(S[:4, :5], S[::2, 1::2])]),
    "onto another axis": ("virtual", [(S[:, 2, 3], S[1, :8, 4]), (S[0, 3], S[2, 1:, 0])]),
    "interleaved": ("h5py", [(S[::2], S[:4]), (S[1::2], S[4:])]),
    "overlapping": ("h5py", [(S[:5], S[:5]), (S[3:], S[:5])]),
    "reshaped": ("h5py", [(S[0, :4, :3], S[0, :2, :6])]),
}
STORAGES = [{}, {"chunks": (2, 3, 4), "compression": "gzip"}, {"scaleoffset": 0}]


def write_virtual(folder, mappings, dtype="i4"):
    """Write a virtual dataset with a source file for each mapping. Give its path and values."""
    layout = h5py.VirtualLayout(VALUES.shape, dtype)
    for number, (place, cells) in enumerate(mappings):
        write(folder / f"part{number}.h5", {"p": VALUES + number}, **STORAGES[number % 3])
        layout[place] = h5py.VirtualSource(f"part{number}.h5", "p", VALUES.shape)[cells]
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=-7)
    with h5py.File(folder / "a.h5") as file:
        return folder / "a.h5", file["v"][()]


def spec_of(path):
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxy"}}}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_equals_h5py(tmp_path, name):
    route, mappings = LAYOUTS[name]
    path, expected = write_virtual(tmp_path, mappings)
    assert_reads(path, expected, route)
    assert np.array_equal([sample["x"] for sample in Samples(spec_of(path))], expected)


def test_a_source_of_another_type_is_converted_by_hdf5(tmp_path):
    assert_reads(*write_virtual(tmp_path, [(S[:], S[:])], "f8"), "h5py")


@pytest.mark.parametrize("name", ["a source for each row", "hyperslabs", "onto another axis"])
@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"cache": "ram"}], ids=str)
def test_crops_across_sources_equal_those_of_a_plain_copy(tmp_path, engine, name, options):
    path, values = write_virtual(tmp_path, LAYOUTS[name][1])
    spec = {"fields": {"x": {"dataset": "v", "axes": "xyz"}}, "symmetry": ALL_48}
    spec |= {"crop": 6, "periodic": "xz", "epoch_size": 32}
    epoch = one_epoch("torch", {**spec, "files": path}, 8, ["x"], **engine, **options)
    plain = write(tmp_path / "plain.h5", {"v": values})
    np.testing.assert_equal(epoch, one_epoch("torch", {**spec, "files": plain}, 8, ["x"]))


@pytest.mark.parametrize("name", ["rows, with a gap", "interleaved"])
def test_a_lost_source_is_never_read_as_fill(tmp_path, name):
    path, _ = write_virtual(tmp_path, LAYOUTS[name][1])
    storage = describe_stored(path)
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(Unreadable, match="part1.h5"):
        read_hyperslab(reader_of(storage), storage)
    with pytest.raises(DataError, match="v is virtual, and its source part1.h5 fails"):
        describe_stored(path)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_a_source_behind_links_is_not_taken_for_its_namesake(tmp_path, storage):
    write(tmp_path / "home.h5", {"real": VALUES, "k": -VALUES}, **storage)
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["outside"] = h5py.ExternalLink("home.h5", "real")
        file["k"] = h5py.SoftLink("/outside")
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[:] = h5py.VirtualSource("links.h5", "k", VALUES.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert_reads(tmp_path / "a.h5", VALUES, "virtual")


def test_scalar_sources_in_the_same_file(tmp_path):
    layout = h5py.VirtualLayout((3,), "f8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(3):
            layout[number] = h5py.VirtualSource(
                file.create_dataset(f"s{number}", data=number + 0.5)
            )
        file.create_virtual_dataset("v", layout)
    assert_reads(tmp_path / "a.h5", np.array([0.5, 1.5, 2.5]))


@pytest.mark.slow
@pytest.mark.parametrize("mmap", [True, False])
def test_a_sample_in_more_files_than_may_be_open(tmp_path, mmap):
    planes = noise((300, 4, 4), "f4")
    layout = h5py.VirtualLayout(planes.shape, planes.dtype)
    for number, plane in enumerate(planes):
        path = write(tmp_path / f"{number}.h5", {"p": plane})
        layout[number] = h5py.VirtualSource(path, "p", plane.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    program = """
        import resource, sys, numpy
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        from dali_cosmo import pipeline
        spec = {"files": sys.argv[1], "fields": {"x": {"dataset": "v", "axes": "xyz"}}}
        options = {"threads": 4, "device": "cpu", "mmap": sys.argv[2] == "True"}
        [batch] = pipeline({**spec, "epoch_size": 8}, 2, **options).run()
        numpy.save(sys.argv[3], batch.as_array())
    """
    run(python_command(program, tmp_path / "a.h5", mmap, tmp_path / "batch.npy"))
    assert np.array_equal(np.load(tmp_path / "batch.npy"), [planes, planes])


def test_an_error_names_the_source(tmp_path):
    path, expected = write_virtual(tmp_path, LAYOUTS["rows, with a gap"][1])
    damage_chunk(tmp_path / "part1.h5", "p", 0)
    samples = Samples(spec_of(path))
    with pytest.raises(DataError, match=r"a.h5: v, row 5, from .*part1.h5: p: the chunk at"):
        samples[5]
    assert np.array_equal(samples[7]["x"], expected[7])


@pytest.mark.parametrize("name", ["a source for each row", "interleaved"])
def test_it_is_not_read_as_fill_for_lack_of_descriptors(tmp_path, name):
    program = """
        import os, resource, sys
        from dali_cosmo._storage.failures import Unreadable
        from support import read_hyperslab, reader_of, describe_stored
        array = describe_stored(sys.argv[1])
        read_hyperslab(reader_of(array), array)  # loads the kernels
        used = len(os.listdir("/proc/self/fd"))
        for limit in range(used + 20, used - 1, -1):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            try:
                print(read_hyperslab(reader_of(array), array).sum())
            except Unreadable:
                print("refused")
    """
    path, expected = write_virtual(tmp_path, LAYOUTS[name][1])
    outcomes = run(python_command(program, path)).stdout.split()
    assert set(outcomes) == {str(expected.sum()), "refused"}


@pytest.fixture
def in_a_subfolder(tmp_path):
    """Virtual and external datasets whose bytes only HDF5's search prefixes can find."""
    (tmp_path / "sub").mkdir()
    write(tmp_path / "sub/s.h5", {"d": np.arange(1.0, 5)})
    np.arange(1.0, 5).tofile(tmp_path / "sub/raw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("external", (4,), "f8", external=[("raw", 0, 32)])
        for name, dtype in (("plain", "f8"), ("converted", "f4")):
            layout = h5py.VirtualLayout((4,), dtype)
            layout[:] = h5py.VirtualSource("s.h5", "d", (4,))
            file.create_virtual_dataset(name, layout)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "prefix", ["${ORIGIN}/sub", "${ORIGIN}/other:${ORIGIN}/sub", "HERE/other:HERE/sub", "HERE/sub"]
)
def test_a_prefix_gives_the_data_where_hdf5_finds_it_and_else_an_error(
    in_a_subfolder, prefix, when
):
    program = """
        import os, sys, h5py
        os.environ.update(HDF5_VDS_PREFIX=sys.argv[2], HDF5_EXTFILE_PREFIX=sys.argv[2])
        from dali_cosmo import DataError, Samples
        for name in ("plain", "converted", "external"):
            try:
                with h5py.File(sys.argv[1]) as file:
                    expected = file[name][()].tolist() == [1, 2, 3, 4]
            except OSError:
                expected = False
            try:
                spec = {"files": sys.argv[1], "fields": {"x": {"dataset": name, "axes": "x"}}}
                assert Samples(spec)[0]["x"].tolist() == [1, 2, 3, 4] and expected
                print("data")
            except DataError as error:
                assert "before Python starts" in str(error) and not expected
                print("error")
    """
    value = prefix.replace("HERE", str(in_a_subfolder))
    variables = {}
    if when == "before":
        variables = {"HDF5_VDS_PREFIX": value, "HDF5_EXTFILE_PREFIX": value}
    command = python_command(program, in_a_subfolder / "a.h5", value)
    outcomes = run(command, **variables).stdout.split()

    # At its start, HDF5 takes one prefix. For virtual sources it later takes a list, unexpanded.
    works_from_start = when == "before" and ":" not in prefix
    virtual = "data" if works_from_start or "HERE" in prefix else "error"
    external = "data" if works_from_start else "error"
    assert outcomes == [virtual, virtual, external]


@pytest.mark.parametrize(
    "name, lost", [("plain", "s.h5"), ("converted", "s.h5"), ("external", "raw")]
)
def test_the_ram_cache_notices_a_deleted_source(in_a_subfolder, monkeypatch, name, lost):
    monkeypatch.chdir(in_a_subfolder / "sub")
    spec = {"files": in_a_subfolder / "a.h5", "fields": {"x": {"dataset": name, "axes": "x"}}}
    with Loader(spec, 1, cache="ram", prefetch=0, device="cpu") as loader:
        assert [batch["x"].tolist() for batch in loader] == [[[1, 2, 3, 4]]]
        (in_a_subfolder / "sub" / lost).unlink()
        with pytest.raises(DataError, match=f"{lost} was deleted"):
            list(loader)
