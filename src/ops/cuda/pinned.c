#include "ops/cuda/pinned.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

enum { SMALL_PAGE = 4096, THREAD_BYTES = 64 << 20 };

/* Most of pinning's time is the system clearing pages, which the driver would ask for on one core. */
static void commit(char *data, int64_t bytes) {
    madvise(data, (size_t)bytes, MADV_HUGEPAGE);
#pragma omp parallel for schedule(dynamic) if (bytes > THREAD_BYTES)
    for (int64_t first = 0; first < bytes; first += THREAD_BYTES)
        for (int64_t at = first; at < min_i64(first + THREAD_BYTES, bytes); at += SMALL_PAGE)
            data[at] = 0;
}

pinned_memory *pinned_new(int64_t bytes) {
    pinned_memory memory = {.bytes = round_up_i64(max_i64(bytes, 1), SMALL_PAGE)};
    size_t size = (size_t)memory.bytes;
    if (memory.bytes > memory_available_bytes())
        return NULL;
    memory.data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory.data == MAP_FAILED)
        return NULL;
    commit(memory.data, memory.bytes);
    if (cudaHostRegister(memory.data, size, cudaHostRegisterMapped) == cudaSuccess)
        return xmemdup(&memory, sizeof memory);
    cudaGetLastError();
    munmap(memory.data, size);
    return NULL;
}

void pinned_free(pinned_memory *memory) {
    cudaHostUnregister(memory->data);
    munmap(memory->data, (size_t)memory->bytes);
    free(memory);
}
