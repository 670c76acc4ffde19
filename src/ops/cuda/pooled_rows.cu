// Makes the paged rows that tokens are pooled into, and their index keys. A block has one row of the batch,
// and a thread four of its columns.
#include "ops/cuda/pooled_ops.cuh"
#include "ops/cuda/pooled_pages.cuh"

namespace pooled {
namespace {

constexpr int WARP_COLUMNS = 4 * 32, MOST_WARPS = 16;

__device__ int own_column() {
    return 4 * threadIdx.x;
}

__device__ int row_width() {
    return 4 * blockDim.x;
}

// Norms, turns and stores the row of a group. Making one reads only weights and the batch's tables.
struct GroupWriter {
    uint8_t *to;
    float4 weight;
    float eps;
    ColumnTurn turn;

    __device__ GroupWriter(const PagedRows &pages, const rms_norm &norm, const end_rotation &rotation,
                           int pages_at, int last_position)
        : to(computed_now(pages.at(pages_at, last_position >> pages.ratio_shift))),
          weight(__ldg(reinterpret_cast<const float4 *>(norm.weight + own_column()))), eps(norm.eps),
          turn(rotation, row_width(), own_column(), last_position - pages.ratio_shift) {}

    // Returns the values after their norm.
    template <row_packing PACKING>
    __device__ float4 write(float4 v) const {
        __shared__ float squares[MOST_WARPS];
        const int lane = threadIdx.x % 32;
        const float own = warp_sum(dot(v, v));
        if (lane == 0)
            squares[threadIdx.x / 32] = own;
        __syncthreads();
        const float total = warp_sum(lane < blockDim.x / 32 ? squares[lane] : 0);
        v = round_to_bf16(v * __frsqrt_rn(total / row_width() + eps) * weight);
        store_packed<PACKING>(to, row_width(), own_column(), pack4<PACKING>(turn.apply(v)));
        return v;
    }
};

// The row's position if it ends a group, or else -1.
__device__ int group_end(const step_seq &seq, int row, int ratio) {
    const int position = seq.position + row - seq.first_row;
    return seq.seat >= 0 && (ratio == 1 || position % 2) ? position : -1;
}

struct Gated {
    float4 values, gates;
};

__device__ float4 pool_pair(const Gated &a, const Gated &b) {
    const auto pool = [](float first, float first_gate, float second, float second_gate) {
        const float largest = fmaxf(first_gate, second_gate);
        const float first_weight = expf(first_gate - largest), second_weight = expf(second_gate - largest);
        return fmaf(second_weight, second, first_weight * first) / (first_weight + second_weight);
    };
    return {pool(a.values.x, a.gates.x, b.values.x, b.gates.x),
            pool(a.values.y, a.gates.y, b.values.y, b.gates.y),
            pool(a.values.z, a.gates.z, b.values.z, b.gates.z),
            pool(a.values.w, a.gates.w, b.values.w, b.gates.w)};
}

struct Pooling {
    pooled_layer layer;
    batch step;
    TrainedReader in;

    __device__ Gated input(int row) const {
        return {in.load4(in.spot(row, own_column())), in.load4(in.spot(row, layer.width + own_column()))};
    }

    // The thread's values. Its gates lie a row's width further on.
    __device__ float4 *pending(int slot, int position) const {
        return reinterpret_cast<float4 *>(step.pool + slot * step.page_bytes + layer.pending_offset) +
               position % layer.n_pending_rows * 2 * blockDim.x + threadIdx.x;
    }

    // Only the first of a pair is ever read back.
    __device__ void keep(const step_seq &seq, int row, int slot) const {
        const int position = seq.position + row - seq.first_row;
        if (seq.seat < 0 || position % 2)
            return;
        const Gated kept = input(row);
        float4 *to = pending(slot, position);
        to[0] = kept.values, to[blockDim.x] = kept.gates;
    }

    __device__ float4 pooled_input(const step_seq &seq, int row) const {
        if (layer.ratio == 1)
            return in.load4(in.spot(row, own_column()));
        const float4 *kept = pending(seq.slot, seq.position - 1);
        return pool_pair(row > seq.first_row ? input(row - 1)
                                             : Gated{__ldcg(kept), __ldcg(kept + blockDim.x)},
                         input(row));
    }
};

__global__ __launch_bounds__(MOST_WARPS * 32) void pool_rows(const __grid_constant__ Pooling job,
                                                             PagedRows pages, TrainedWriter out) {
    let_next_start();
    const int row = blockIdx.x;
    const step_seq seq = job.step.seqs[job.step.row_seqs[row]];
    float4 latent = {};
    if (const int position = group_end(seq, row, job.layer.ratio); position >= 0) {
        const GroupWriter writer(pages, job.layer.norm, job.layer.rotation, seq.pages_at, position);
        wait_for_previous();
        latent = writer.write<PACKED_FP4_FINELY>(round_to_bf16(job.pooled_input(seq, row)));
    } else {
        wait_for_previous();
    }
    out.store4(row, own_column(), latent);
    // A prefill's last row may overwrite what its first has read, so one block does both.
    if (job.layer.ratio > 1 && (is_decode(&seq) || row == seq.first_row))
        job.keep(seq, is_decode(&seq) ? row : row + seq.n_rows - 1, seq.slot);
}

__global__ __launch_bounds__(MOST_WARPS * 32) void keep_pending(const __grid_constant__ Pooling job,
                                                                step_checkpoint checkpoint) {
    let_next_start();
    const step_seq &seq = job.step.seqs[checkpoint.seq];
    wait_for_previous();
    job.keep(seq, seq.first_row + checkpoint.position - 1 - seq.position, checkpoint.slot);
}

__global__ __launch_bounds__(KEY_WIDTH / 4) void pooled_keys(const __grid_constant__ Pooling job,
                                                             PagedRows pages) {
    let_next_start();
    const int row = blockIdx.x;
    const step_seq &seq = job.step.seqs[job.step.row_seqs[row]];
    const int position = group_end(seq, row, job.layer.ratio);
    if (position < 0)
        return wait_for_previous();
    const GroupWriter writer(pages, job.layer.key_norm, job.layer.rotation, seq.pages_at, position);
    const RowSpot spot = job.in.spot(row, own_column());
    wait_for_previous();
    writer.write<PACKED_FP4>(job.in.load4(spot));
}

} // namespace
} // namespace pooled

using namespace pooled;

bool cuda_prepare_pooling(device *d, const pooled_layer *layer, kaon_error *err) {
    if (layer->ratio != 1 && layer->ratio != 2)
        return refuse(err, "cannot pool %d tokens into a row: the GPU pools 1 or 2", layer->ratio);
    if (layer->ratio > 1 && layer->n_pending_rows < layer->ratio)
        return refuse(err, "pooling a pair needs a ring of 2 rows, and has %d", layer->n_pending_rows);
    if (layer->width < 1 || layer->width > MOST_WARPS * WARP_COLUMNS || layer->width % WARP_COLUMNS)
        return refuse(err, "pooled rows have %d dimensions; the GPU runs multiples of %d up to %d",
                      layer->width, WARP_COLUMNS, MOST_WARPS * WARP_COLUMNS);
    if (layer->key_width != KEY_WIDTH)
        return refuse(err, "index keys have %d dimensions; the GPU runs only %d", layer->key_width,
                      KEY_WIDTH);
    if (layer->rotation.dim < 0 || layer->rotation.dim > KEY_WIDTH || layer->rotation.dim % 4)
        return refuse(err, "pooled rows have %d rotary dimensions; the GPU turns a multiple of 4 up to %d",
                      layer->rotation.dim, KEY_WIDTH);
    if (!d->options.rounds_as_trained || layer->packing != PACKED_FP4_FINELY ||
        layer->key_packing != PACKED_FP4)
        return refuse(err, "the GPU keeps pooled rows and their keys only in FP4, rounded as in training");
    return true;
}

void cuda_pool_rows(device *base, activation *out, unsigned feeds, activation *in, const pooled_layer *layer,
                    const batch *b) {
    CudaDevice *d = as_cuda(base);
    const Pooling job = {*layer, *b, TrainedReader(in)};
    const PagedRows pages(b, layer->ratio, layer->page_offset,
                          packed_row_bytes(layer->packing, layer->width));
    launch(d, pool_rows, {dim3(b->n_rows), layer->width / 4}, job, pages, TrainedWriter(out, feeds));
    for (const step_checkpoint *c = b->host_checkpoints; c < b->host_checkpoints + b->n_checkpoints; c++)
        if (c->position % layer->ratio)
            launch(d, keep_pending, {dim3(1), layer->width / 4}, job, *c);
}

void cuda_write_pooled_keys(device *d, activation *keys, const pooled_layer *layer, const batch *b) {
    launch(as_cuda(d), pooled_keys, {dim3(b->n_rows), KEY_WIDTH / 4},
           Pooling{*layer, *b, TrainedReader(keys)}, paged_keys(layer, b));
}
