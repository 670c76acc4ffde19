// The ops over ranks, and what the device owes them.
#pragma once
#include "ops/cuda/device.cuh"

bool cuda_prepare_collective(device *d, int32_t max_rows, int32_t width, kaon_error *err);
bool cuda_connect_ranks(device *d, kaon_error *err);
void cuda_sum_ranks(device *d, activation *rows, int32_t n_rows);
void cuda_join_ranks(device *d, activation *out, activation *own, int32_t width, int32_t n_rows);

// Sets d->collectives if the device belongs to a group.
void collectives_open(CudaDevice *d);
// Waits for the event, unless the ranks fail first, which goes to d->lost.
void await_with_ranks(CudaDevice *d, cudaEvent_t event);
// Whether the stream may hold a kernel that waits for ever for a lost rank.
bool may_never_drain(CudaDevice *d);

// A graph cannot wait for the host's own collectives. So a capture is cut at each, and the part before it is
// kept as a pause. No second stream may run past a collective.
struct Pause;
// Those of the capture that has just ended, or NULL. They run before its last part.
Pause *take_pauses(CudaDevice *d);
void run_pauses(CudaDevice *d, const Pause *first);
