#!/usr/bin/env bash
# Tests, trains and benchmarks on a GPU, offline, in at most 9 minutes on 16 cores. Each result is
# printed when it is ready, and a failing stage does not stop the others. OUTPUT_DIRECTORY receives
# summary.txt, and results.tar.gz with every log, table and plot.
#
# Usage: scripts/gpu_check.sh [--cpu] OUTPUT_DIRECTORY [STAGE...]
#   Named stages run alone, with ten times their timeout. `tests` names all test files.
#   --cpu runs every stage at a tiny size, with no GPU.
#   PYTHON names the interpreter; it needs the package's run and test requirements.
set -uo pipefail
device=cuda
[ "${1:-}" = --cpu ] && device=cpu && shift
[ $# -ge 1 ] || { sed -n '6,9s/^# //p' "$0" >&2; exit 2; }
mkdir -p "$1" && output_directory=$(cd "$1" && pwd) || exit 2
shift
selected_stages=" $* "
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-python3}
summary=$output_directory/summary.txt
scratch=$(mktemp -d)
results=$scratch/results
mkdir "$results"
write_archive() { tar -czf "$output_directory/results.tar.gz" -C "$scratch" results; }
trap 'write_archive; rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1
: > "$summary"

# Stages are interrupted at this time, which leaves 10 of the 540 seconds for them to exit.
deadline=530 timeout_factor=1
if [ $# -gt 0 ] || [ $device = cpu ]; then deadline=5300 timeout_factor=10; fi
# These start first: a CPU can check the Trainer's CUDA code only with stand-ins.
trainer_tests=(tests/test_{schedules,trainer,optimizers,divergence,differential,tracing}.py)

is_selected() {
  [ "$selected_stages" = "  " ] || [[ $selected_stages == *" $1 "* ]] ||
    [[ $1 == test_* && $selected_stages == *" tests "* ]]
}

# run_stage NAME TIMEOUT LINE_COUNT COMMAND...
# The summary receives the last LINE_COUNT lines of the output, or the tracebacks of a failure.
run_stage() {
  local name=$1 timeout=$(($2 * timeout_factor)) line_count=$3 start_time=$SECONDS status=passed
  local log=$results/$name.log
  shift 3
  is_selected "$name" || return 0
  timeout=$((timeout < deadline - SECONDS ? timeout : deadline - SECONDS))
  # An interrupted benchmark or test run still prints the results that it has.
  timeout --signal=INT --kill-after=5 $((timeout > 0 ? timeout : 1)) "$@" > "$log" 2>&1
  case $? in
    0) ;;
    124 | 137) status="TIMED OUT" line_count=30 ;;
    *) status=FAILED line_count=30 ;;
  esac
  local report
  report=$(sed -En '/^=+ (ERRORS|FAILURES) =+$/,$p' "$log")
  [ -n "$report" ] || report=$(tail -n "$line_count" "$log")
  # One write, so that the reports of concurrent stages do not interleave.
  printf '\n== %s: %s in %d s\n%s\n' "$name" "$status" $((SECONDS - start_time)) "$report" \
    > "$scratch/$name.report"
  cat "$scratch/$name.report" >> "$summary"
  cat "$scratch/$name.report"
}

# Stages that measure no time run concurrently, at most one for each core.
start_stage() {
  while [ "$(jobs -rp | wc -l)" -ge "$(by_device "$(nproc)" 1)" ]; do wait -n; done
  OMP_NUM_THREADS=2 run_stage "$@" &
}

# Prints its first argument on a GPU, and its second with --cpu.
by_device() { if [ $device = cuda ]; then echo "$1"; else echo "$2"; fi; }

run_benchmark() {
  run_stage "$1" "$2" "$3" "$python" -m dcl_fast bench "${@:4}" --device $device --out "$results/$1"
  write_archive
}

# Python in the checkout needs the extension there, where any build leaves it.
if ! "$python" -c 'import dcl_fast._C' 2> /dev/null; then
  capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null | head -n 1)
  selected_stages="  " run_stage build 180 1 \
    env DCL_FAST_CUDA="$(by_device ON OFF)" TORCH_CUDA_ARCH_LIST="$capability" \
    "$python" -m pip wheel --no-build-isolation --no-deps --no-index --wheel-dir "$scratch" .
fi
# Without this check, a machine with no usable GPU would skip every test and pass.
start_stage info 60 1 "$python" -c '
import sys
from dcl_fast.bench.machine import describe
print(machine := describe())
sys.exit(machine["cuda_unavailable"] if sys.argv[1] == "cuda" else None)' $device

# A device-side assert breaks its process's CUDA context, so each file has a process of its own.
test_files=(tests/test_structure.py)
if [ $device = cuda ]; then
  mapfile -t test_files < <(printf '%s\n' "${trainer_tests[@]}" tests/test_*.py | awk '!listed[$0]++')
fi
for file in "${test_files[@]}"; do
  # Status 5 means that the file has no GPU test.
  start_stage "$(basename "$file" .py)" 190 1 bash -c '"$@" || [ $? = 5 ]' - \
    "$python" -m pytest -q --tb=short -p no:cacheprovider --basetemp "$scratch/${file##*/}" \
    -m "$(by_device "gpu and not slow" "not gpu")" "$file"
done
start_stage train 90 4 "$python" -m dcl_fast train --device $device --out "$scratch/run" \
  $(by_device "-k 16" "-k 2 --epochs 1")
for tool in memcheck racecheck; do
  sanitizer=(compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=exchange_kernel)
  # With torch's allocator off, every tensor has its own bounds. Some sandboxes refuse the tool.
  start_stage "$tool" 120 2 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(by_device "${sanitizer[*]}" "") \
    "$python" scripts/kernel_tour.py $device
done
wait
cp "$scratch"/run/{summary.json,curves.png} "$results" 2> /dev/null
write_archive

run_benchmark bench-mlp 50 7 train --model mlp --precision float32 --skip compile scratch \
  $(by_device "-k 256" "tight -k 2 --steps 3")
run_benchmark bench-small-cnn 70 7 train --model small-cnn --skip compile scratch \
  $(by_device "-k 64 --precision bfloat16" "tight -k 2 --steps 3 --batch-size 4 --precision float32")
run_benchmark bench-exchange 70 60 --seconds 0.1 --skip compile --max-gb 6 \
  $(by_device "--model resnet18 mobilenet_v2 gpt2 -k 2 8 64" "--model 50k-net -k 2")
run_benchmark bench-extrapolate 30 14 extrapolate --seconds 0.1 --skip compile \
  $(by_device "--model resnet18 mobilenet_v2 -k 8 64" "--model 50k-net -k 2")
run_benchmark bench-resnet18 70 7 train --skip compile tight scratch \
  $(by_device "--model resnet18 -k 16 --precision bfloat16" "--model cnn -k 2 --steps 3 --precision float32")
run_stage overlap 30 1 "$python" scripts/trace_overlap.py $device "$results/trace.json.gz"
run_stage sweep 30 40 "$python" scripts/tune_kernel.py $device $(by_device "" 50k-net)

exit_status=0
for name in $selected_stages; do
  grep -q "^== ${name/#tests/test_.*}: " "$summary" ||
    { echo "there is no stage named $name" >&2; exit_status=1; }
done
echo
grep '^== ' "$summary"
grep -Eq '^== .*: (FAILED|TIMED OUT) in' "$summary" && exit_status=1
exit $exit_status
