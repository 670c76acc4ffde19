// Window attention: the choice of its kernel, and the kernels that make keys for it and for the rings.
#include "ops/cuda/window_ops.cuh"
#include "ops/cuda/window_rows.cuh"

#include <algorithm>
#include <utility>

struct RingWrite {
    const activation *keys;
    const step_seq *seqs;
    int64_t ring_offset;

    bool operator==(const RingWrite &other) const {
        return keys == other.keys && seqs == other.seqs && ring_offset == other.ring_offset;
    }
};

struct WindowWork {
    // In a step of decodes the attention writes the ring itself, at places where nothing lives. That spares a
    // launch: the write_window that follows finds its work noted here.
    RingWrite done;
    int most_clusters[1 + MOST_SHARING_BLOCKS]; // by their size
};

namespace {

constexpr int CHECKPOINTS_AT_ONCE = 32, FEWEST_HEADS = 4, MOST_GRID_ROWS = 65535;

__global__ void window_make_keys(const __grid_constant__ WindowAttention job) {
    __shared__ float4 squares;
    const int row = blockIdx.x;
    let_next_start();
    RowKeys keys = job.find_keys(row);
    const KeyMaker maker(job, row);
    wait_for_previous();
    keys.n_pooled = job.count_pooled(keys);
    const Packed4 key = maker.make(job, squares);
    maker.store(job.batch_keys + (int64_t)row * KEY_BYTES, key);
    job.write_ring(keys, key);
    if (threadIdx.x == 0)
        job.row_keys[row] = keys;
}

// Gives the ring of `slot` what the sequence has at `position`. The whole block calls this.
__device__ void fill_position(const WindowKeys &job, int index, int slot, int position) {
    __shared__ float4 squares;
    const step_seq &seq = job.b.seqs[index];
    if (seq.seat < 0 || position < 0)
        return wait_for_previous();
    const int place = position % job.layer.n_ring_rows;
    if (position >= seq.position) {
        const KeyMaker maker(job, seq.first_row + position - seq.position);
        wait_for_previous();
        return maker.store(job.ring_row(slot, place), maker.make(job, squares));
    }
    wait_for_previous();
    const uint4 *from = reinterpret_cast<const uint4 *>(job.ring_row(seq.slot, place)) + threadIdx.x;
    if (threadIdx.x < KEY_BYTES / sizeof *from && (!job.sees_ring(index) || slot != seq.slot))
        reinterpret_cast<uint4 *>(job.ring_row(slot, place))[threadIdx.x] =
            job.sees_ring(index) ? __ldcg(from) : uint4{};
}

struct Checkpoints {
    step_checkpoint all[CHECKPOINTS_AT_ONCE];
};

// In both, a block has the position that lies blockIdx.x before the ring's last.
__global__ void window_fill_checkpoints(const __grid_constant__ WindowKeys job,
                                        const __grid_constant__ Checkpoints some) {
    const step_checkpoint &c = some.all[blockIdx.y];
    let_next_start();
    fill_position(job, c.seq, c.slot, c.position - 1 - (int)blockIdx.x);
}

__global__ void window_fill_rings(const __grid_constant__ WindowKeys job) {
    const int index = blockIdx.y, age = blockIdx.x;
    let_next_start();
    const step_seq &seq = job.b.seqs[index];
    const bool writes =
        (!job.stretches || job.stretches[index].ends_the_prefill) && age < max(seq.n_rows, job.layer.window);
    fill_position(job, index, seq.slot, writes ? seq.position + seq.n_rows - 1 - age : -1);
}

bool has_only_decodes(const batch &b) {
    return b.n_decodes == b.n_seqs;
}

bool check_layer(const device *d, const window_layer *layer, kaon_error *err) {
    const pooled_layer *pooled = layer->pooled;
    if (layer->width != HEAD_WIDTH)
        return refuse(err, "attention's heads have %d dimensions; the GPU runs %d", layer->width, HEAD_WIDTH);
    if (layer->rotation.dim < 0 || layer->rotation.dim > TURNED_WIDTH || layer->rotation.dim % 2)
        return refuse(err,
                      "attention's heads have %d rotary dimensions; the GPU turns an even number up to %d",
                      layer->rotation.dim, TURNED_WIDTH);
    if (layer->n_heads < 1 || layer->n_heads > TILE_QUERIES)
        return refuse(err, "attention has %d heads; the GPU runs from 1 to %d", layer->n_heads, TILE_QUERIES);
    if (layer->window < 1 || layer->window > layer->n_ring_rows)
        return refuse(err, "attention's window must be from 1 to its ring's %d rows, not %d",
                      layer->n_ring_rows, layer->window);
    if (pooled && pooled->width != layer->width)
        return refuse(err, "attention's heads have %d dimensions, but its pooled rows have %d", layer->width,
                      pooled->width);
    if (!d->options.rounds_as_trained || layer->packing != PACKED_FP8 ||
        (pooled && pooled->packing != PACKED_FP4_FINELY))
        return refuse(
            err, "the GPU runs window attention only with the roundings that its model was trained with");
    return true;
}

int count_recent_tiles(const WindowAttention &job) {
    return ceil_div(job.layer.window + (job.layer.sees_block ? job.b.decode_rows : 0), TILE_KEYS);
}

// A block can make one key, and can receive keys only in its first tile.
bool makes_own_keys(const WindowAttention &job, NarrowShape shape) {
    return has_only_decodes(job.b) && shape.n_blocks >= max_int(job.b.decode_rows, count_recent_tiles(job));
}

// Microseconds, as drive_time_window measures them. Two blocks of the narrow kernel may share an SM.
float estimate_time(const CudaDevice *d, const WindowAttention &job, NarrowShape shape) {
    const int n_tiles = count_recent_tiles(job) + ceil_div(job.chosen.top_k, TILE_KEYS);
    const float making_keys = makes_own_keys(job, shape) ? 0 : 1;
    if (!shape.n_blocks)
        return making_keys + 4 + ceil_div(job.b.n_rows, d->n_sms) * (4 + 1.9f * n_tiles);
    const int n_clusters = job.b.n_rows * ceil_div(job.layer.n_heads, shape.n_heads);
    const int on_an_sm = ceil_div(n_clusters, max_int(d->window_work->most_clusters[shape.n_blocks], 1));
    const float of_block = 3.5f + 0.12f * shape.n_heads + 1.9f * ceil_div(n_tiles, shape.n_blocks);
    return making_keys + of_block * fmaxf(1, 0.7f * on_an_sm);
}

NarrowShape choose_shape(const CudaDevice *d, const WindowAttention &job) {
    NarrowShape best = {};
    for (int n_heads = NARROW_HEADS; n_heads >= FEWEST_HEADS && job.b.n_rows <= MOST_GRID_ROWS; n_heads /= 2)
        for (NarrowShape shape = {n_heads, 1}; shape.n_blocks <= MOST_SHARING_BLOCKS; shape.n_blocks++)
            if (estimate_time(d, job, shape) < estimate_time(d, job, best))
                best = shape;
    return best;
}

} // namespace

bool cuda_prepare_window(device *base, const window_layer *layer, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    if (!check_layer(d, layer, err))
        return false;
    if (!d->window_work) {
        d->window_work = static_cast<WindowWork *>(alloc_record(d, sizeof(WindowWork)));
        for (int size = 1; size <= MOST_SHARING_BLOCKS; size++)
            d->window_work->most_clusters[size] = count_narrow_clusters(d, size);
    }
    return reserve_scratch(d, d->options.max_rows * int64_t{sizeof(RowKeys) + KEY_BYTES}, err);
}

void cuda_window_attention(device *base, activation *out, unsigned feeds, activation *queries,
                           const column_run *keys, const selection *chosen, const row_stretch *stretches,
                           const window_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    WindowAttention job = {{TrainedReader(*keys), stretches, *layer, *b},
                           TrainedReader(queries),
                           TrainedWriter(out, feeds),
                           chosen ? *chosen : selection{},
                           chosen ? layer->pooled->page_offset : 0};
    job.writes_ring = has_only_decodes(*b) && !layer->sees_block && !stretches &&
                      layer->window + b->decode_rows - 1 <= layer->n_ring_rows;
    d->window_work->done = job.writes_ring ? RingWrite{keys->rows, b->seqs, layer->ring_offset} : RingWrite{};
    const NarrowShape shape = choose_shape(d, job);
    if (!makes_own_keys(job, shape)) {
        job.row_keys = static_cast<RowKeys *>(d->scratch);
        job.batch_keys = reinterpret_cast<uint8_t *>(job.row_keys + b->n_rows);
        if (!shape.n_blocks)
            make_plain(d, as_cuda(queries), b->n_rows);
        launch(d, window_make_keys, {dim3(b->n_rows), WARPGROUP}, job);
        job.writes_ring = false;
    }
    shape.n_blocks ? launch_window_narrow(d, job, shape) : launch_window_wide(d, job);
}

void cuda_write_window(device *base, const column_run *keys, const row_stretch *stretches,
                       const window_layer *layer, const batch *b) {
    CudaDevice *d = as_cuda(base);
    if (std::exchange(d->window_work->done, {}) == RingWrite{keys->rows, b->seqs, layer->ring_offset})
        return;
    const WindowKeys job = {TrainedReader(*keys), stretches, *layer, *b};
    // A checkpoint near a chunk's start needs rows that the chunk overwrites.
    for (int first = 0; first < b->n_checkpoints; first += CHECKPOINTS_AT_ONCE) {
        Checkpoints some = {};
        const int count = min_int(CHECKPOINTS_AT_ONCE, b->n_checkpoints - first);
        std::copy_n(b->host_checkpoints + first, count, some.all);
        launch(d, window_fill_checkpoints, {dim3(layer->window, count), WARPGROUP}, job, some);
    }
    const int n_places =
        has_only_decodes(*b) && !stretches ? min_int(b->decode_rows, layer->n_ring_rows) : layer->n_ring_rows;
    launch(d, window_fill_rings, {dim3(n_places, b->n_seqs), WARPGROUP}, job);
}
