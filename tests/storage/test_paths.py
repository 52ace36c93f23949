"""A path is a store and a key. No test here makes a request."""

import os
import pickle

import pytest

from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._storage.stores.local import LOCAL
from dali_cosmo._storage.stores.path import StorePath
from dali_cosmo._storage.stores.registry import parse_path

NO_SETTINGS = StorageKeys()
SETTINGS = StorageKeys(endpoint="https://minio.invalid", region="eu-1", anonymous=True)
SECRET_URL = "https://me:hunter2@data.invalid/get/a.h5?id=1&sig=SESAME"

REMOTE_PATHS = [
    parse_path("s3://bucket/runs/a.h5", NO_SETTINGS),
    parse_path("s3://bucket/runs/a.h5", SETTINGS),
    parse_path("gs://bucket/runs/a.h5", SETTINGS),
    parse_path("https://data.invalid/get/a.h5", NO_SETTINGS),
    parse_path("https://data.invalid/get/a.h5?id=2", NO_SETTINGS),
    parse_path(SECRET_URL, NO_SETTINGS),
]
PATHS = [StorePath(LOCAL, "/runs/a.h5"), *REMOTE_PATHS]


@pytest.mark.parametrize("url", ["s3://bucket", "s3://bucket/", "az://bucket/a b/[1]?.h5"])
def test_a_path_prints_as_it_was_written(url):
    path = parse_path(url, SETTINGS)
    assert f"{path}" == url
    assert repr([path]) == repr([url])


def test_a_path_holds_no_secret():
    path = parse_path(SECRET_URL, NO_SETTINGS)
    assert str(path) == "https://data.invalid/get/a.h5"
    everything = f"{path.store!r} {path.identity} {pickle.dumps(path)}"
    assert "hunter2" not in everything
    assert "SESAME" not in everything


def test_paths_differ_by_their_stores_settings_but_not_by_a_signature():
    assert len(set(PATHS)) == len(PATHS)
    assert len({path.identity for path in PATHS}) == len(PATHS)
    backwards = PATHS[::-1]
    assert sorted(backwards) == sorted(PATHS)
    renewed_url = SECRET_URL.replace("SESAME", "new")
    assert parse_path(renewed_url, NO_SETTINGS) == parse_path(SECRET_URL, NO_SETTINGS)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_path_is_equal_after_pickling(path):
    assert pickle.loads(pickle.dumps(path)) in {path}


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_canonical_path_is_not_copied(path):
    assert path.absolute() is path


@pytest.mark.parametrize("key", ["a.h5", "/runs//a.h5", "/runs/./a.h5", "/runs/", "/.hidden", "/"])
def test_a_local_path_is_made_absolute(key):
    assert StorePath(LOCAL, key).absolute() == StorePath(LOCAL, os.path.abspath(key))


def test_identities_are_those_that_users_splits_rest_on():
    """A `fraction` may rank files by these texts, so they must never change."""
    assert parse_path("s3://bucket/a.h5", NO_SETTINGS).identity == "s3://bucket/a.h5"
    assert parse_path("s3://bucket/a.h5", SETTINGS).identity == (
        "s3+pmrgk3teobxws3tuei5caitior2ha4z2f4xw22lonfxs42loozqwy2leeiwcaitsmvt"
        "ws33oei5caitfouwtcirmeargc3tpnz4w233vomrduiduoj2wk7i://bucket/a.h5"
    )
    assert parse_path(SECRET_URL, NO_SETTINGS).identity == (
        "https+d4nbl57nd4lg25j4://data.invalid/get/a.h5"
    )


def test_only_a_local_path_is_the_operating_systems():
    assert StorePath(LOCAL, "/runs/a.h5").os_path == "/runs/a.h5"
    assert {path.os_path for path in REMOTE_PATHS} == {None}


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_path_is_its_parent_and_its_name(path):
    assert path.name == "a.h5"
    assert path.parent / "a.h5" == path
    assert str(path.parent / "") == str(path).removesuffix("a.h5")
    root = path.parent.parent
    assert str(root) in ("/", "s3://bucket", "gs://bucket", "https://data.invalid")
    assert root.parent == root
    assert root / path.parent.name == path.parent
