#include "host_twin.h"

bool tests_a_gpu(void) {
    device *d = harness_open(1, 1);
    bool is_gpu = d->kind == DEVICE_CUDA;
    d->ops->close(d);
    return is_gpu;
}

device *open_cpu(device_options options) {
    kaon_error err;
    device *d = device_open(DEVICE_CPU, &options, &err);
    if (!d)
        fail_msg("%s", err.message);
    return d;
}

batch batch_on(device *d, const batch *on_host, int32_t n_words, char *pool) {
    batch b = *on_host;
    int64_t column_bytes = b.n_rows * (int64_t)sizeof(int32_t);
    b.host_seqs = b.n_decodes < b.n_seqs ? on_host->seqs : NULL;
    b.seqs = to_device(d, b.seqs, b.n_seqs * (int64_t)sizeof *b.seqs);
    b.words = to_device(d, b.words, n_words * (int64_t)sizeof *b.words);
    b.positions = to_device(d, b.positions, column_bytes);
    b.row_seqs = to_device(d, b.row_seqs, column_bytes);
    b.tokens = b.output_rows = NULL;
    b.pool = pool;
    return b;
}
