#!/usr/bin/env bash
# Builds against the torch that $PYTHON has, with no network, then runs the CUDA benchmarks,
# the sanitizer and the CUDA tests. A stage that fails does not stop the later ones. Their time
# limits add up to eleven minutes.
#
# That Python also needs the package's dependencies, pytest, pytest-xdist, hypothesis,
# transformers, timm and peft.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1
export PYTHONPATH="$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
build=build/gpu
failed=()

stage() {
  local name=$1 seconds=$2
  shift 2
  echo "== $name"
  timeout "$seconds" "$@" || failed+=("$name")
}

"$PYTHON" -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" || exit 1

stage configure 20 cmake -S . -B $build -DPython_EXECUTABLE="$(command -v "$PYTHON")" \
  -DCMAKE_CUDA_ARCHITECTURES=native
stage build 150 cmake --build $build --target _C --parallel "$JOBS"
stage install 5 cmake --install $build --prefix python/torchlot
[ ${#failed[@]} -eq 0 ] || exit 1
stage "build CUB" 25 nvcc -O3 -std=c++17 -arch=native -shared -Xcompiler -fPIC \
  benchmarks/cub_segments.cu -o $build/cub_segments.so

stage "operators' speed" 40 "$PYTHON" benchmarks/gpu_operators.py $build/cub_segments.so
stage "steps' speed" 240 "$PYTHON" benchmarks/gpu_steps.py

# Without torch's caching allocator each tensor is an allocation of its own, so an overrun shows.
for tool in memcheck racecheck; do
  stage "$tool" 25 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool \
    --error-exitcode 1 --kernel-name kns=torchlot \
    "$PYTHON" -m pytest -q -m cuda -k "every_kernel or gpu_noise" tests/python/test_cuda.py
done
stage tests 100 "$PYTHON" -m pytest -q -m cuda --tb=short --numprocesses 4 \
  tests/python/test_cuda.py tests/python/ops/test_{ops,segment_reduce,sizes}.py \
  tests/python/data/test_device_batches.py \
  tests/python/clipping/test_clipping_{device_fallback,paths,precision,recurrent,rules,tensor_cores}.py

echo "failed stages: ${failed[*]:-none}"
[ ${#failed[@]} -eq 0 ]
