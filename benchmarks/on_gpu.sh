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

"$python" -c 'import sys, dali_cosmo._graph.cuda as c; sys.exit(not c.gpu_count() and "No GPU.")' ||
  exit 1
mkdir -p "$out"
prepare='import sys, pathlib, benchmarks.cases as c, benchmarks.stock_dali as d
d.convert_to_npy(c.prepared(sys.argv[1], pathlib.Path(sys.argv[2]).resolve(), False))'
for case in cosmoflow nyx; do  # while the tests run, which time nothing
  step 170 "$case-data" -c "$prepare" "$case" "$data" &
done
step 170 tests -m pytest -m gpu
wait
for case in cosmoflow nyx; do
  step 135 "$case" -m benchmarks "$case" --device gpu --data "$data" --out "$out/$case" \
    --seconds 1 --contenders 'dali_cosmo$|feed|DataLoader($|, torch)|npy|limit: host'
done
step 25 questions -m benchmarks.gpu --data "$data"
exit $status
