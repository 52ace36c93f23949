"""The programs that the benchmarks keep as text, to run in any checkout, do run."""

import json
import subprocess

import pytest
from support import environment, python_command

from benchmarks import caller, starts


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", [caller, starts], ids=lambda module: module.__name__)
def test_a_program_prints_a_time(shards, benchmark):
    printed = subprocess.check_output(
        python_command(benchmark._PROGRAM),
        input=json.dumps([shards, 2]),
        env=environment(),
        text=True,
    )
    assert float(printed) > 0
