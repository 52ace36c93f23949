"""`make gpu` keeps what it has learnt when a step fails, crashes or hangs, or when it is ended."""

import signal
import sys
import tarfile
import textwrap

import pytest
from on_gpu import IS_SIMULATED
from support import python_command, run, start, wait_until

from benchmarks.gpu.__main__ import steps
from benchmarks.gpu.steps import Run, Step

FINDING = "from benchmarks.gpu.findings import record; record('Figures', {{'of': '{}'}})\n"
TESTS = """
    import time

    def test_passes():
        pass

    def test_fails():
        assert 6 * 7 == 41

    def test_hangs():
        time.sleep(1000)
"""


def step(name, code, seconds=60):
    return Step(name, seconds, ["-c", FINDING.format(name) + code])


def archived(out, path):
    with tarfile.open(out / "gpu.tar.gz") as archive:
        return archive.extractfile(f"gpu/{path}").read().decode()


@pytest.fixture
def out(tmp_path, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    return tmp_path / "out"


def test_the_important_steps_come_first(tmp_path):
    all_steps = steps(tmp_path, is_simulated=False)
    names = [step.name for step in all_steps if not step.runs_beside_tests]
    assert names[:3] == ["values", "hand-over", "speed-cosmoflow"]


def test_no_step_outlasts_the_whole_runs_limit(out):
    chosen = [step("hangs", "import time; time.sleep(1000)", seconds=1000), step("late", "")]
    assert not Run(chosen, out, seconds=1).run()
    summary = (out / "gpu.md").read_text()
    assert "| hangs | out of time |" in summary
    assert "| late | not run |" in summary


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_step_that_fails_crashes_or_hangs_loses_only_itself(out, tmp_path, on_gpu):
    if on_gpu and not IS_SIMULATED:
        pytest.skip("a real GPU's time is better spent")
    (tmp_path / "test_some.py").write_text(textwrap.dedent(TESTS))
    logged = ["-m", "pytest", "-n1", "-p", "benchmarks.gpu.pytest_log", str(tmp_path)]
    uses_gpu = "from dali_cosmo._graph import cuda; cuda.synchronize(0)\n" if on_gpu else ""
    chosen = [
        step("fails", uses_gpu + "raise ValueError('no such thing')"),
        step("crashes", uses_gpu + "import ctypes; ctypes.string_at(0)"),
        step("hangs", uses_gpu + "import time\ndef stuck(): time.sleep(1000)\nstuck()", seconds=8),
        Step("tests", 15, logged),
        step("passes", ""),
    ]
    assert not Run(chosen, out, seconds=200).run()

    assert sorted(path.name for path in out.iterdir()) == ["gpu.md", "gpu.tar.gz"]
    summary = (out / "gpu.md").read_text()
    for expected in [
        "| fails | failed |",
        "ValueError: no such thing",
        "| crashes | ended by SIGSEGV |",
        "in string_at",
        "| hangs | out of time |",
        "in stuck",
        "| 1 failed, 1 passed, 1 unfinished |",
        "failed: test_some.py::test_fails",
        "assert (6 * 7) == 41",
        "unfinished: test_some.py::test_hangs",
        "| passes | passed |",
        "| fails |\n| crashes |\n| hangs |\n| passes |",  # each one's finding
    ]:
        assert expected in summary
    assert "in test_hangs" in archived(out, "tests/log.txt")
    assert archived(out, "gpu.md") == summary


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_ended_keeps_its_finished_steps(out, tmp_path, ending):
    program = """
        import signal, sys
        from pathlib import Path
        from benchmarks.gpu.steps import Run, Step

        signal.signal(signal.SIGINT, signal.default_int_handler)
        finds, waits = (["-c", code] for code in sys.argv[2:])
        steps = [Step("first", 60, finds), Step("second", 60, waits), Step("third", 60, finds)]
        Run(steps, Path(sys.argv[1]), seconds=200).run()
    """
    begun = tmp_path / "begun"
    waits = f"import time; time.sleep(0.5); open({str(begun)!r}, 'w'); time.sleep(10)"
    with start(python_command(program, out, FINDING.format("first"), waits)) as process:
        wait_until(begun.exists)
        process.send_signal(ending)
    summary = archived(out, "gpu.md")
    assert "| first | passed |" in summary
    assert "| third | not run |" in summary
    assert "| first |\n" in summary


def test_it_says_so_where_there_is_no_gpu(out):
    result = run([sys.executable, "-m", "benchmarks.gpu"], check=False, CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (1, "There is no GPU.\n")
