"""Tests and times the GPU path in under ten minutes, and leaves one archive and one summary."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.cases import GPU_CASES
from benchmarks.contender import has_jax_for_gpus
from benchmarks.gpu.steps import Run, Step
from dali_cosmo._graph.cuda import gpu_count

VALUE_TESTS = [f"tests/engines/test_{name}.py" for name in ("values", "steps", "physics")]
HANDOVER_TESTS = [
    f"tests/loader/test_{name}.py"
    for name in ("gpu_handover", "gpu_captures", "dalis_iterator", "jax")
]
CONTENDERS = "dali_cosmo($|, DALI|, JAX)|limit: (host|copy and)|DALI, .npy"
SECONDS = 580
SLOWER_IN_SIMULATION = 20


def tests(name: str, seconds: float, *selection: str) -> Step:
    """A step that runs GPU tests in parallel."""
    in_parallel = ["--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal"]
    logged = ["-p", "benchmarks.gpu.pytest_log", "--tb=short", "--durations=5"]
    return Step(name, seconds, ["-m", "pytest", "-m", "gpu", *in_parallel, *logged, *selection])


def steps(data: Path, is_simulated: bool) -> list[Step]:
    """All steps, in order. Each limit is about 1.5 times the time with an H100 and 16 cores."""
    files = ["--data", str(data)]
    if is_simulated:  # where neither PyTorch's kernels nor its profiler run
        files.append("--small")
        timing = ["--contenders", f"{CONTENDERS}|DataLoader$", "--rounds=1", "--seconds=0.01"]
        training = ["--device=cpu", "--seconds=0.01"]
    else:
        timing = ["--contenders", f"{CONTENDERS}|torch in the loop", "--seconds=0.5"]
        training = []

    def writing(case: str) -> Step:
        arguments = ["-m", "benchmarks.gpu.data", case, *files]
        return Step(f"data-{case}", 110, arguments, runs_beside_tests=True)

    def speed(case: str) -> Step:
        reporting = ["--out={folder}", "--no-charts"]
        arguments = ["-m", "benchmarks", case, "--device=gpu", *reporting, *files, *timing]
        return Step(f"speed-{case}", 100, arguments, is_timed=True)

    def timed(name: str, seconds: float, module: str, *arguments: str) -> Step:
        command = ["-m", f"benchmarks.gpu.{module}", *arguments, *files]
        return Step(name, seconds, command, is_timed=True)

    all_steps = [
        *(writing(case) for case in GPU_CASES),
        tests("values", 70, *VALUE_TESTS),
        tests("hand-over", 60, *HANDOVER_TESTS),
        *(speed(case) for case in GPU_CASES),
        timed("training", 110, "training", "torch", *training),
        timed("device", 30, "device"),
    ]
    if has_jax_for_gpus() or is_simulated:
        all_steps.append(timed("training-jax", 30, "training", "jax", *training))
    ignored = (f"--ignore={path}" for path in VALUE_TESTS + HANDOVER_TESTS)
    return [*all_steps, tests("other-tests", 130, *ignored)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help="the starts of names; default all")
    parser.add_argument("--data", type=Path, default=Path("data"), help="for 7 GB of files")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--simulated", action="store_true", help="tiny samples, and no speeds")
    args = parser.parse_args()
    if not gpu_count():
        sys.exit("There is no GPU.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a job's time limit sends it

    with tempfile.TemporaryDirectory() as temporary:
        data = Path(temporary) if args.simulated else args.data.resolve()
        patience = SLOWER_IN_SIMULATION if args.simulated else 1
        chosen = []
        for step in steps(data, args.simulated):
            if not args.steps or step.name.startswith(tuple(args.steps)):
                chosen.append(step._replace(seconds=step.seconds * patience))
        if not chosen:
            parser.error(f"no step's name begins with {' or '.join(args.steps)}")
        has_passed = Run(chosen, args.out, SECONDS * patience, args.simulated).run()
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
