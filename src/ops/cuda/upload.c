#include "ops/cuda/upload.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <cuda_runtime_api.h>
#include <omp.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LANES = 12, CHUNK_BYTES = 2 << 20 };

static const char UNSENT[] = "the copy to the GPU failed";

/* A thread reads into one half of its staging memory while the other half is on the bus. */
typedef struct {
    cudaStream_t stream;
    cudaEvent_t sent[2];
    int turn;
} lane;

struct uploader {
    char *staging; /* [n_lanes][2][CHUNK_BYTES], pinned */
    int gpu, n_lanes;
    lane lanes[MAX_LANES];
};

uploader *uploader_new(kaon_error *err) {
    uploader *u = xcalloc(1, sizeof *u);
    int wanted = min_int(omp_get_num_procs(), MAX_LANES);
    cudaGetDevice(&u->gpu);
    cudaError_t status = cudaMallocHost((void **)&u->staging, (size_t)wanted * 2 * CHUNK_BYTES);
    for (; !status && u->n_lanes < wanted; u->n_lanes++) {
        lane *l = &u->lanes[u->n_lanes];
        status = cudaStreamCreateWithFlags(&l->stream, cudaStreamNonBlocking);
        for (int half = 0; !status && half < 2; half++)
            status = cudaEventCreateWithFlags(&l->sent[half], cudaEventDisableTiming);
    }
    if (!status)
        return u;
    error_set(err, KAON_FAILED, "", "cannot set up copies to the GPU: %s", cudaGetErrorString(status));
    uploader_free(u);
    return NULL;
}

void uploader_free(uploader *u) {
    if (!u)
        return;
    for (lane *l = u->lanes; l < u->lanes + u->n_lanes; l++) {
        cudaEventDestroy(l->sent[0]);
        cudaEventDestroy(l->sent[1]);
        cudaStreamDestroy(l->stream);
    }
    cudaFreeHost(u->staging);
    free(u);
}

static bool read_chunk(char *to, const stored_tensor *tensor, int64_t at, int64_t bytes) {
    if (tensor->fd <= 0) {
        memcpy(to, (const char *)tensor->data + at, (size_t)bytes);
        return true;
    }
    for (int64_t done = 0, got; done < bytes; done += got) {
        got = pread(tensor->fd, to + done, (size_t)(bytes - done), tensor->file_offset + at + done);
        if (got <= 0)
            return false;
    }
    return true;
}

/* Through the mapping: a run may be a few bytes, and a call to the kernel for each would cost far more. */
static void gather_runs(char *to, const tensor_copy *copy, int64_t at, int64_t bytes) {
    const char *run = (const char *)copy->tensor->data + copy->from + at / copy->run_bytes * copy->stride;
    for (int64_t done = 0, skip = at % copy->run_bytes; done < bytes; run += copy->stride, skip = 0) {
        int64_t len = min_i64(copy->run_bytes - skip, bytes - done);
        memcpy(to + done, run + skip, (size_t)len);
        done += len;
    }
}

/* Returns what went wrong, or NULL. */
static const char *send_chunk(uploader *u, const tensor_copy *copy, int64_t at) {
    lane *l = &u->lanes[omp_get_thread_num()];
    l->turn ^= 1;
    char *chunk = u->staging + ((l - u->lanes) * 2 + l->turn) * CHUNK_BYTES;
    int64_t len = min_i64(CHUNK_BYTES, copy->n_runs * copy->run_bytes - at);
    if (cudaSetDevice(u->gpu) || cudaEventSynchronize(l->sent[l->turn]))
        return UNSENT;
    if (copy->stride != copy->run_bytes)
        gather_runs(chunk, copy, at, len);
    else if (!read_chunk(chunk, copy->tensor, copy->from + at, len))
        return "its file could not be read to the end";
    if (cudaMemcpyAsync((char *)copy->to + at, chunk, (size_t)len, cudaMemcpyHostToDevice, l->stream) ||
        cudaEventRecord(l->sent[l->turn], l->stream))
        return UNSENT;
    return NULL;
}

bool uploader_copy(uploader *u, const tensor_copy *copies, int n_copies, kaon_error *err) {
    const char *failure = NULL;
    const tensor_copy *failed = copies;
#pragma omp parallel num_threads(u->n_lanes)
    for (const tensor_copy *copy = copies; copy < copies + n_copies; copy++) {
#pragma omp for schedule(dynamic) nowait
        for (int64_t at = 0; at < copy->n_runs * copy->run_bytes; at += CHUNK_BYTES) {
            const char *wrong = send_chunk(u, copy, at);
            if (wrong) {
#pragma omp critical
                failure = wrong, failed = copy;
            }
        }
    }
    for (int i = 0; i < u->n_lanes; i++)
        if (cudaStreamSynchronize(u->lanes[i].stream))
            failure = UNSENT;
    return !failure || refuse_as(err, KAON_FAILED, "", "%s: %s", failed->tensor->name, failure);
}
