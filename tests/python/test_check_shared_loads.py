"""The check of the kernels' machine code, on small kernels that have the fault and that do not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.full  # the quick tests also run in builds without CUDA

ROOT = Path(__file__).resolve().parents[2]
KERNEL = """#include "ops/cuda/hopper.cuh"
__global__ void stream(float *out, const float *in, int n) {
    __shared__ alignas(16) float tile[128];
    __shared__ uint64_t full, empty;
    for (int i = 0; i < n; i++) {
        if (threadIdx.x == 0)
            copy_bytes(shared_address(tile), in + 128 * i, sizeof tile, shared_address(&full));
        barrier_wait(shared_address(&full), i % 2);
        const float x = tile[threadIdx.x];
        HANDOVER;
        out[128 * i + threadIdx.x] = x;
    }
}
"""
BARRIERS = ["__syncthreads()", "barrier_arrive(shared_address(&empty))", "if (n > 1) sync_named(1, 128)"]


@pytest.fixture
def check(cmake_cache, tmp_path):
    if cmake_cache["KAON_CUDA"] != "ON":
        pytest.skip("this build has no CUDA compiler")
    nvcc = cmake_cache["CMAKE_CUDA_COMPILER"]

    def run(source):
        (tmp_path / "stream.cu").write_text(source)
        flags = "-gencode=arch=compute_90a,code=sm_90a", "-lineinfo", f"-I{ROOT}/src"
        subprocess.run([nvcc, *flags, "-c", "stream.cu"], cwd=tmp_path, check=True)
        command = sys.executable, ROOT / "tools/check_shared_loads.py", tmp_path / "stream.o"
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("barrier", BARRIERS)
def test_a_load_that_is_pending_at_a_barrier_is_named(check, barrier):
    done = check(KERNEL.replace("HANDOVER", barrier))
    assert done.returncode == 1
    assert re.search(r"^the load at stream.cu:9 may not have ended at .*stream.cu:10$", done.stderr, re.M)


@pytest.mark.parametrize("wait", ["fence_async_proxy()", "out[n] = x"])
def test_a_fence_or_a_use_ends_a_load(check, wait):
    done = check(KERNEL.replace("HANDOVER", f"{wait}; __syncthreads()"))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_program_without_copies_does_not_pass_unread(check):
    done = check("__global__ void idle() {}")
    assert done.returncode == 1 and "no kernel that uses the copy engine" in done.stderr
