"""A slow start says what it is doing."""

import io
import sys
import time

import pytest

from dali_cosmo import Samples, _notice
from dali_cosmo._catalog.scan import saved_scans
from dali_cosmo._jit import compiler
from dali_cosmo.torch import Loader

LISTING = "dali_cosmo: Listing the samples. Later starts reuse the result.\n"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slow_files(monkeypatch):
    """Makes the scan of each file take as long as a start may stay silent."""
    seconds = 0.3
    scan_file = saved_scans.scan_file

    def scan_slowly(*arguments):
        time.sleep(seconds)
        return scan_file(*arguments)

    monkeypatch.setattr(_notice, "_PATIENCE_SECONDS", seconds)
    monkeypatch.setattr(saved_scans, "scan_file", scan_slowly)


@pytest.mark.parametrize(("shard", "times"), [(0, 1), (1, 0)])
def test_one_rank_says_once_that_it_lists(shards, slow_files, capsys, shard, times):
    Loader(shards, 2, shard_id=shard, num_shards=2).close()
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count(LISTING) == times


def test_a_quick_start_is_silent(shards, capsys):
    Loader(shards, 2).close()
    assert capsys.readouterr().err == ""


def test_a_terminal_sees_the_progress(shards, slow_files, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    Samples(shards)
    assert "Listing the samples" in terminal.getvalue()
    assert "67%" in terminal.getvalue()  # two of the three files


def trivial_kernel(*, variant: int):
    return variant


def test_the_seconds_of_all_kernels_add_up(monkeypatch, capsys):
    """No kernel is slow enough for a notice by itself."""
    monkeypatch.setattr(_notice, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(compiler._Linker, "address_of", lambda *_: time.sleep(0.2))
    _notice.reset_notices(speaks=True)
    kernel = compiler.Kernel(trivial_kernel)
    for variant in range(6):
        kernel.address(variant=variant)
    assert capsys.readouterr().err.count("dali_cosmo: Compiling code for this data.") == 1
