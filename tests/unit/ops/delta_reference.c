#include "delta_reference.h"

#include "base/memory.h"

#include <math.h>
#include <stddef.h>
#include <string.h>

enum { N = DELTA_HEAD, HISTORY = DELTA_CONV - 1 };

static int channels_of(const delta_layer *layer) {
    return (2 * layer->n_key_heads + layer->n_value_heads) * N;
}

delta_memory delta_new_memory(const delta_layer *layer, const delta_memory *from) {
    size_t n_state = (size_t)layer->n_value_heads * N * N;
    size_t bytes = (n_state + (size_t)HISTORY * channels_of(layer)) * sizeof(double);
    double *values = from ? xmemdup(from->state, bytes) : xcalloc(1, bytes);
    return (delta_memory){values, values + n_state};
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double sum_of_squares(const double *x) {
    double sum = 0;
    for (int i = 0; i < N; i++)
        sum += x[i] * x[i];
    return sum;
}

static void reference_convolve(double *out, const delta_layer *layer, double *window, const float *row) {
    int channels = channels_of(layer);
    for (int c = 0; c < channels; c++) {
        double sum = 0;
        for (int tap = 0; tap < DELTA_CONV; tap++) {
            double input = tap < HISTORY ? window[tap * channels + c] : row[c];
            sum += input * layer->conv[tap * channels + c];
            if (tap > 0)
                window[(tap - 1) * channels + c] = input;
        }
        out[c] = sum * sigmoid(sum);
    }
}

static void reference_recur(double *out, double (*state)[N], const double *q, const double *k,
                            const double *v, double beta, const double *decays) {
    double k_scale = 1 / sqrt(sum_of_squares(k) + 1e-6), q_scale = 1 / sqrt((sum_of_squares(q) + 1e-6) * N);
    double known[N] = {0};
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++)
            known[j] += decays[i] * state[i][j] * k[i] * k_scale;
    memset(out, 0, N * sizeof *out);
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) {
            state[i][j] = decays[i] * state[i][j] + k[i] * k_scale * beta * (v[j] - known[j]);
            out[j] += state[i][j] * q[i] * q_scale;
        }
}

static void find_decays(double *decays, const delta_layer *layer, const float *a, int head) {
    double exp_a_log = -layer->decay_rate[head];
    for (int i = 0; i < N; i++) {
        int at = layer->by_channel ? head * N + i : head;
        double x = (double)a[at] + layer->dt_bias[at];
        decays[i] = i > 0 && !layer->by_channel ? decays[0]
                    : layer->decay_floor < 0    ? exp(layer->decay_floor * sigmoid(exp_a_log * x))
                                                : exp(-exp_a_log * log1p(exp(x)));
    }
}

void delta_reference(float *out, const delta_layer *layer, delta_memory m, const delta_token *token) {
    int n_keys = layer->n_key_heads, n_values = layer->n_value_heads;
    double(*heads)[N] = xmalloc((size_t)channels_of(layer) * sizeof(double));
    reference_convolve(heads[0], layer, m.window, token->qkv);
    for (int head = 0; head < n_values; head++) {
        int key_head = head / (n_values / n_keys);
        double decays[N], o[N];
        find_decays(decays, layer, token->a, head);
        reference_recur(o, (double(*)[N])m.state + (ptrdiff_t)head * N, heads[key_head],
                        heads[n_keys + key_head], heads[2 * n_keys + head], sigmoid(token->b[head]), decays);
        double scale = 1 / sqrt(sum_of_squares(o) / N + layer->out_norm.eps);
        for (int j = 0; j < N; j++) {
            double z = token->z[head * N + j], gate = layer->by_channel ? sigmoid(z) : z * sigmoid(z);
            out[head * N + j] = (float)(o[j] * scale * layer->out_norm.weight[j] * gate);
        }
    }
    free(heads);
}
