/* Copies stored tensors to the GPU on many threads: one thread reads the page cache at a tenth of the bus's
 * rate. */
#pragma once
#include "weights/checkpoint.h"

typedef struct uploader uploader;

typedef struct {
    void *to;
    const stored_tensor *tensor;
    int64_t from; /* within the tensor */
    /* Runs that start `stride` apart in the tensor, and arrive without the gaps. */
    int64_t n_runs, run_bytes, stride;
} tensor_copy;

uploader *uploader_new(kaon_error *err);
void uploader_free(uploader *u);
/* Returns once all have arrived. */
bool uploader_copy(uploader *u, const tensor_copy *copies, int n_copies, kaon_error *err);
