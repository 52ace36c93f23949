#!/usr/bin/env bash
# The GPU tests, then the GPU benchmarks, from the checkout. The steps' limits add up to 8 minutes.
set -uo pipefail
python=${PYTHON:-python3}
data=${DATA:-data}
out=${OUT:-results}
status=0

step() {
  timeout --kill-after=2 "$1" "$python" "${@:3}" 2>&1 | tee "$out/$2.log" ||
    { echo "$2 failed, or ran out of its $1 s." >&2; status=1; }
}

"$python" -c 'import sys, dali_cosmo._engines.cuda as c; sys.exit(not c.gpu_count() and "No GPU.")' ||
  exit 1
mkdir -p "$out"
step 170 tests -m pytest -m gpu
step 275 benchmarks -m benchmarks cosmoflow nyx --device gpu --data "$data" --out "$out" \
  --seconds 1 --contenders 'dali_cosmo$|feed|DataLoader($|, torch)|npy|limit: (host|memory)'
step 25 questions -m benchmarks.gpu --data "$data"
exit $status
