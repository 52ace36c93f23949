"""A bad file is a DataError that says where and why, and never zeros."""

import errno
import os
import shutil

import h5py
import numpy as np
import pytest
from support import (
    damage_chunk,
    describe_stored,
    noise,
    numbered_shards,
    python_command,
    start,
    write,
)

from dali_cosmo import DataError, Samples

STORAGE = pytest.mark.parametrize(
    "storage", [{}, {"chunks": True}, {"scaleoffset": 2}], ids=["contiguous", "chunked", "h5py"]
)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "is empty. Copy"),
        (b"hello" * 500, "is not HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (b"CDF\x02" + bytes(28), "is netCDF-3.* nccopy -k nc4 .*rec1.h5 converted.nc"),
    ],
    ids=["empty", "text", "lfs", "netcdf3"],
)
def test_not_hdf5(shards, tmp_path, content, cause):
    (tmp_path / "rec1.h5").write_bytes(content)
    with pytest.raises(DataError, match=f"rec1.h5: {cause}") as raised:
        Samples({**shards, "files": tmp_path / "rec1.h5"})
    assert "out of `files`" not in str(raised.value)  # there is no other file


def test_cut_short(shards, tmp_path):
    os.truncate(tmp_path / "rec1.h5", 2100)
    with pytest.raises(DataError, match="rec1.h5: is cut short, at 2,100 bytes"):
        Samples(shards)


def test_a_pipe_does_not_hang(shards, tmp_path):
    os.mkfifo(tmp_path / "rec9.h5")
    with pytest.raises(DataError, match="rec9.h5: is not a regular file"):
        Samples(shards)


def test_no_permission(shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.chmod("rec0.h5", 0)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with pytest.raises(DataError, match="rec0.h5: cannot be .*Permission denied"):
            describe_stored("rec0.h5", "cube")
    finally:
        os.seteuid(user)


def test_still_open_for_writing(shards, tmp_path):
    with h5py.File(tmp_path / "rec1.h5", "r+"), pytest.raises(DataError, match="open for writing"):
        Samples(shards)
    program = "import h5py, sys; f = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    with start(python_command(program, tmp_path / "rec1.h5")) as writer:
        writer.stdout.readline()
        with pytest.raises(DataError, match="rec1.h5: is still open for writing"):
            Samples(shards)
        writer.communicate("\n")


@STORAGE
@pytest.mark.parametrize("locking", [None, False, True])
def test_the_user_may_hold_the_file_open(tmp_path, storage, locking):
    spec = numbered_shards(tmp_path, [3], **storage)
    with h5py.File(tmp_path / "rec0.h5", locking=locking) as file:
        dataset = file["cube"]
        assert np.array_equal(Samples(spec)[2]["x"], dataset[2])


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_file_system_without_locks(shards, monkeypatch, number):
    class WithoutLocks(h5py.File):
        def __init__(self, name, mode="r", locking=None):
            if isinstance(name, str) and locking is not False:
                raise OSError(number, "Unable to lock file")
            super().__init__(name, mode, locking=locking)

    monkeypatch.setattr(h5py, "File", WithoutLocks)
    assert Samples(shards)[6]["x"].mean() == 6


@pytest.mark.parametrize(
    "storage, cause",
    [
        ({"compression": "gzip"}, "not a whole gzip stream"),
        ({"fletcher32": True}, "fails its Fletcher-32 checksum"),
        ({"compression": "szip", "fletcher32": True}, "may be damaged"),
    ],
    ids=["gzip", "checksum", "h5py"],
)
def test_a_damaged_chunk(tmp_path, storage, cause):
    values = noise((3, 500), "u1")
    path = write(tmp_path / "a.h5", {"v": values}, chunks=(1, 500), **storage)
    damage_chunk(path, "v", 1)
    samples = Samples({"files": path, "fields": {"x": {"dataset": "v", "axes": "nx"}}})
    with pytest.raises(DataError, match=f"a.h5: v, row 1: .*{cause}"):
        samples[1]
    assert np.array_equal(samples[2]["x"], values[2])


@pytest.mark.parametrize(
    "replacement, cause",
    [
        (None, "has no 'cube'"),
        (h5py.SoftLink("/gone"), "cube is a dangling link to /gone"),
        (h5py.ExternalLink("gone.h5", "/cube"), "cube is a dangling link to gone.h5"),
        (np.ones((2, 4, 4, 5)), r"cube has shape \(2, 4, 4, 5\), but .*rec0.h5"),
        (np.ones((2, 4, 4)), r"cube has shape \(2, 4, 4\)"),
        (np.full((2, 4, 4, 4), b"text"), "cube holds strings"),
        (np.zeros((2, 4, 4, 4), "f4,i4"), "cube holds compound records"),
        (np.zeros((2, 4, 4, 4), "c8"), r"cube has shape \(2, 4, 4, 4, 2\)"),
    ],
    ids=["missing", "soft", "external", "shape", "rank", "string", "compound", "complex"],
)
def test_one_shard_differs(shards, tmp_path, replacement, cause):
    with h5py.File(tmp_path / "rec1.h5", "r+") as file:
        del file["cube"]
        if replacement is not None:
            file["cube"] = replacement
    with pytest.raises(DataError, match=f"rec1.h5: {cause}"):
        Samples(shards)


def replace_by_another(path):
    shutil.copy(path.with_name("rec0.h5"), path.with_name("new"))
    os.replace(path.with_name("new"), path)


@STORAGE
@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    "change",
    [os.remove, replace_by_another, lambda path: os.truncate(path, path.stat().st_size - 10)],
    ids=["deleted", "replaced", "cut"],
)
def test_a_file_changes_after_it_was_catalogued(tmp_path, storage, was_read, change):
    samples = Samples(numbered_shards(tmp_path, [3, 3], **storage))
    if was_read:
        assert samples[5]["x"].mean() == 5
    change(tmp_path / "rec1.h5")
    with pytest.raises(DataError, match="rec1.h5: cube, row 2: .*(deleted|has changed)"):
        samples[5]


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("failures", [3, 4])
def test_transient_errors_are_retried_three_times(shards, monkeypatch, number, failures):
    from dali_cosmo._read import reader

    samples = Samples(shards)
    real_open = os.open
    failures_to_come = failures

    def flaky_open(path, *others, **keywords):
        nonlocal failures_to_come
        if str(path).endswith(".h5") and failures_to_come:
            failures_to_come -= 1
            raise OSError(number, os.strerror(number))
        return real_open(path, *others, **keywords)

    monkeypatch.setattr(reader, "RETRY_PAUSES", [0] * len(reader.RETRY_PAUSES))
    monkeypatch.setattr(os, "open", flaky_open)
    if failures == 3:
        assert samples[6]["x"].mean() == 6
    else:
        with pytest.raises(DataError, match=f"rec1.h5: cube, row 1: .*{os.strerror(number)}"):
            samples[6]


@STORAGE
def test_files_are_never_changed(tmp_path, storage):
    spec = numbered_shards(tmp_path, [3], **storage)
    path = tmp_path / "rec0.h5"

    def snapshot():
        return path.read_bytes(), path.stat().st_mtime_ns, os.listdir(tmp_path)

    before = snapshot()
    assert len(list(Samples(spec))) == 3
    assert snapshot() == before
