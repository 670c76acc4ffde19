// The ops of hyper-connections and Engram, as ops.h describes them, and the row ops of such models.
#pragma once
#include "ops/cuda/device.cuh"

bool cuda_prepare_streams(device *d, int32_t width, kaon_error *err);
void cuda_begin_streams(device *d, const residual_streams *s, activation *in, int32_t n_rows);
void cuda_add_to_streams(device *d, const residual_streams *s, activation *update, int32_t n_rows);
void cuda_read_streams(device *d, activation *out, unsigned feeds, const residual_streams *s,
                       activation *update, const stream_site *site, int32_t n_rows);
void cuda_average_streams(device *d, activation *out, int32_t out_column, const residual_streams *s,
                          int32_t n_rows);

host_table *cuda_load_host_table(device *d, const stored_tensor *values, const stored_tensor *scales,
                                 int64_t n_rows, int32_t width, kaon_error *err);
bool cuda_prepare_engram(device *d, const engram_layer *layer, kaon_error *err);
void cuda_recall_classes(device *d, int32_t *ngrams, const ngram_history *history, const batch *b);
void cuda_fetch_engrams(device *d, int32_t *table_rows, const int32_t *ngrams, const engram_layer *layer,
                        int32_t n_rows);
void cuda_take_engrams(device *d, activation *out, unsigned feeds, const int32_t *table_rows,
                       const engram_layer *layer, int32_t n_rows);
void cuda_add_engrams(device *d, const residual_streams *s, activation *in, const engram_layer *layer,
                      int32_t n_rows);

// take_columns and a gated unit on a device that rounds as trained.
void take_as_trained(CudaDevice *d, activation *out, unsigned feeds, int out_column, const column_run &in,
                     const rms_norm *n, int n_rows);
void activate_as_trained(CudaDevice *d, activation *out, unsigned feeds, activation *gate_up,
                         const gated_unit &unit, int n_rows);
