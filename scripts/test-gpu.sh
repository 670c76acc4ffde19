#!/usr/bin/env bash
# Builds for CUDA, and runs the op tests and the whole models' tests on the GPU. Its arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=scripts/venv.sh
source scripts/venv.sh

CUDA=on
install_missing "${BUILD_NEEDS[@]}" libcmocka-dev openmpi-bin make=make
prepare_venv
configure may-install -DKAON_TESTS=ON
compile --target all

# PyPI's torch brings an NCCL, for machines without.
for folder in "$VENV"/lib/python*/site-packages/nvidia/nccl/lib; do
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
done

status=0
for source in $(grep -l harness_init tests/unit/*/test_*.c) tests/unit/engine/test_{model_runner,tunings}.c; do
    "$BUILD/$(basename "$source" .c)" cuda || status=1
done
KAON_BUILD=$BUILD "$VENV/bin/python" -m pytest -rfEs tests/python/gpu_*.py "$@" || status=1
exit $status
