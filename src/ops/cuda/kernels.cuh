// The CUDA ops, as ops.h describes them.
#pragma once
#include "ops/cuda/device.cuh"

bool cuda_prepare_attention(device *d, const attention_layer *layer, kaon_error *err);
void cuda_attention(device *d, activation *out, unsigned feeds, activation *qkv, const attention_layer *layer,
                    const batch *b);

bool cuda_prepare_latent(device *d, const latent_layer *layer, kaon_error *err);
void cuda_write_latents(device *d, activation *latents, const latent_layer *layer, const batch *b);
void cuda_latent_attention(device *d, activation *out, unsigned feeds, activation *queries,
                           const column_run *gate, const selection *chosen, const latent_layer *layer,
                           const batch *b);

bool cuda_prepare_delta(device *d, const delta_layer *layer, kaon_error *err);
void cuda_delta_net(device *d, activation *out, unsigned feeds, activation *qkvz, activation *gates,
                    const delta_layer *layer, const batch *b);
void cuda_channel_delta(device *d, activation *out, unsigned feeds, const channel_delta_inputs *in,
                        const delta_layer *layer, const batch *b);
void cuda_delta_fold(device *d, char *slot, const delta_layer *layer, int32_t n_records);

bool cuda_prepare_index(device *d, const index_layer *layer, kaon_error *err);
void cuda_select_keys(device *d, const selection *out, activation *queries, activation *keys,
                      activation *head_weights, const index_layer *layer, const batch *b);
void cuda_score_keys(device *d, const key_scores *out, activation *queries, activation *head_weights,
                     const index_layer *layer, const batch *b);
void cuda_best_keys(device *d, const selection *out, const key_scores *scores, const batch *b);
bool cuda_admits_index(device *d, const index_layer *layer, const matrix *query_up, int32_t top_k,
                       kaon_error *why);
bool cuda_index_at_once(device *d, const selection *out, const key_scores *scores, const index_inputs *in,
                        const index_layer *layer, const batch *b);

void *cuda_alloc_host(device *d, int64_t bytes);
void cuda_copy(device *d, void *to, const void *from, int64_t bytes);
void *cuda_new_mark(device *d);
bool cuda_copy_beside(device *d, int lane, void *mark, const byte_copy *copies, int32_t n_copies);

void cuda_embed(device *d, activation *out, const matrix *table, const int32_t *tokens, int32_t n_rows);
void cuda_embed_held(device *d, activation *out, const matrix *table, int32_t first, const int32_t *tokens,
                     int32_t n_rows);
void cuda_add_norm(device *d, activation *out, unsigned feeds, int32_t out_column, activation *residual,
                   activation *delta, const rms_norm *n, int32_t n_rows);
void cuda_gather(device *d, activation *out, activation *in, const int32_t *rows, int32_t n_rows);
void cuda_swiglu(CudaDevice *d, CudaRows *out, unsigned feeds, CudaRows *gate_up, int n_rows);
void cuda_take_columns(device *d, activation *out, unsigned feeds, int32_t out_column, const column_run *in,
                       const rms_norm *n, int32_t n_rows);
void cuda_add_rows(device *d, activation *sum, activation *extra, const column_run *gate, int32_t n_rows);
void cuda_write_sigmoids(device *d, float *out, int32_t stride, activation *in, const float *bias,
                         int32_t n_rows);
void cuda_mix_norm(device *d, activation *out, unsigned feeds, activation *residual, activation *delta,
                   const residual_mix *mix, const rms_norm *n, int32_t n_rows);
void cuda_linear_gated(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                       const matrix *w, const gated_unit *unit, int32_t n_rows);
void cuda_write_rows(device *d, activation *rows, const float *values, int32_t n_rows);
void cuda_read_rows(device *d, float *values, activation *rows, feed form, int32_t n_rows);

matrix *cuda_load_matrix(device *d, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err);
expert_matrices *cuda_load_experts(device *d, const matrix_part *parts, int32_t count, int n_parts,
                                   int32_t cols, kaon_error *err);
activation *cuda_new_activation(device *d, rows_kind kind, int32_t max_rows, int32_t width);

void cuda_linear_pair(device *d, activation *out, activation *second_out, activation *in, const matrix *w,
                      const matrix *second_w, int32_t n_rows);
void cuda_linear(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);
void cuda_linear_groups(device *d, activation *out, activation *in, const matrix *w, int32_t n_rows);
void cuda_linear_swiglu(device *d, activation *out, unsigned feeds, activation *scratch, activation *in,
                        const matrix *w, int32_t n_rows);

void cuda_sample(device *d, const step_tables *t, activation *logits);
void cuda_argmax(device *d, int32_t *tokens, activation *logits, int32_t n_rows);
const screen *cuda_new_screen(device *d, const matrix *head);
void cuda_best_tokens(device *d, int32_t *tokens, activation *scratch, activation *in, const screen *s,
                      int32_t n_rows);
void cuda_apply_rule(device *d, step_rule rule, const step_tables *t);

bool cuda_prepare_mixture(device *d, const mixture_layer *layer, kaon_error *err);
void cuda_route(device *d, const routes *out, activation *logits, const mixture_layer *layer, const batch *b);
void cuda_run_experts(device *d, activation *out, activation *in, const routes *chosen,
                      const mixture_layer *layer, int32_t n_rows);
void cuda_route_and_run(device *d, activation *out, activation *in, const routes *chosen, activation *logits,
                        const mixture_layer *layer, const batch *b);

bool cuda_prepare_branch(device *d, kaon_error *err);
bool cuda_begin_branch(device *d, int32_t n_rows);
void cuda_end_branch(device *d);
void cuda_join_branch(device *d);

void cuda_begin_one_launch(device *d, const batch *b);
void cuda_end_one_launch(device *d);
// Launches the stages that were recorded so far, and goes on recording.
void launch_recorded(CudaDevice *d);

// `is_tainted` is from alloc_host, and has its marks after the next fence.
void cuda_find_tainted(device *d, bool *is_tainted, activation *rows, const batch *b);

bool cuda_begin_profile(device *d, kaon_error *err);
int cuda_end_profile(device *d, kernel_time *times, int max_times);
