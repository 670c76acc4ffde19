// A run of stages as the parameters of one kernel.
#pragma once
#include "ops/cuda/stage.cuh"

struct ProgramStep {
    int kind, offset; // of its type among the stages, and of its value among the arguments
    int n_blocks;
    // Takes block 0. Small stages fall on different SMs, so that each gets ready while the one before runs.
    int first_resident;
    int n_earlier; // arrivals: one for each earlier step from each resident block that had work in it
};

struct Program {
    static constexpr int MAX_STEPS = 24, ARGUMENT_BYTES = 16 * 1024;

    unsigned *arrived; // 0 between launches
    int most_polls;    // should something else hold an SM for good, the launch fails instead of hanging
    int n_steps, n_arrivals;
    ProgramStep steps[MAX_STEPS];
    alignas(CUtensorMap) char arguments[ARGUMENT_BYTES];
};

struct StageKind {
    const void *tag;
    int bytes;
};

bool recorder_open(CudaDevice *d);

// NULL for a type that the kernel lacks.
const StageKind *find_stage(const void *tag, int *kind);
void launch_program(CudaDevice *d, const Program &program, int shared_bytes, bool overlaps);
