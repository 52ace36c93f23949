"""A short, seeded run of the fused engine's guard-page fuzzer. `make fuzz` runs it for longer."""

import sys

from support import ROOT, run


def test_the_fused_engine_stays_inside_its_buffers():
    result = run([sys.executable, ROOT / "tests/fuzz/fused.py", "--seed", 0, "--cases", 60])
    assert "60 cases passed" in result.stdout
