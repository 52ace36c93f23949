#!/usr/bin/env bash
# The GPU tests, then the GPU benchmarks, from the checkout. The steps' limits add up to 8 minutes.
# With SIMULATOR, a command that runs Python on a simulated GPU, this only shows that each step works.
set -uo pipefail
python=(${SIMULATOR:+"$SIMULATOR"} "${PYTHON:-python3}")
data=${DATA:-data}
out=${OUT:-results}
contenders='dali_cosmo$|feed|DataLoader($|, torch in workers)|npy|limit: host'
status=0
if [[ -n ${SIMULATOR:-} ]]; then
  data=$(mktemp --directory) out=$data sizes=(--small) rounds=(--rounds 1 --seconds 0.01) patience=20
  trap 'rm -rf "$data"' EXIT
else
  contenders+='|in the loop' # PyTorch's own kernels do not run in simulation
  sizes=() rounds=(--seconds 1) patience=1
fi

step() {
  timeout --kill-after=2 $(($1 * patience)) "${python[@]}" "${@:3}" 2>&1 | tee "$out/$2.log" ||
    { echo "$2 failed, or ran out of its $(($1 * patience)) s." >&2; status=1; }
}

"${python[@]}" -c 'import sys, dali_cosmo._graph.cuda as c; sys.exit(not c.gpu_count() and "No GPU.")' ||
  exit 1
mkdir -p "$out"
prepare='import sys, pathlib, benchmarks.cases as c, benchmarks.stock_dali as d
d.convert_to_npy(c.prepared(sys.argv[1], pathlib.Path(sys.argv[2]).resolve(), "--small" in sys.argv))'
for case in cosmoflow nyx; do  # while the tests run, which time nothing
  step 170 "$case-data" -c "$prepare" "$case" "$data" "${sizes[@]}" &
done
step 170 tests -m pytest -m gpu --numprocesses auto --maxprocesses 8 --dist worksteal
wait
for case in cosmoflow nyx; do
  step 135 "$case" -m benchmarks "$case" --device gpu --data "$data" --out "$out/$case" \
    --contenders "$contenders" "${sizes[@]}" "${rounds[@]}"
done
step 25 questions -m benchmarks.gpu --data "$data" "${sizes[@]}"
[[ -z ${SIMULATOR:-} ]] || echo "This was a simulation, so its speeds mean nothing."
exit $status
