// Attention of absorbed queries over FP8 latents, which are both the keys and the values.
//
// Both products are transposed. So the latents are the operand that comes from registers, where they widen to
// FP16 without passing through shared memory again, and a tile's count of queries can fit the heads. One
// warpgroup makes the scores and their weights, two add up half of the dimensions each, and one fills the
// tiles. In all of them a thread's columns are queries.
#include "ops/cuda/latent_tiles.cuh"
#include "ops/cuda/mma.cuh"

namespace {

constexpr int SCORERS_BARRIER = 1, SPAN_BARRIER = 2;
// A weight is 2^(score - top + LIFT): near the end of FP16's range, a million faint keys still count. The top
// may lag SLACK behind the true one, which spares nearly every pass over the sums.
constexpr float LIFT = 9, SLACK = 6;

// Where a key lies in its tile. The gaps spread any eight keys over the banks.
__host__ __device__ constexpr int key_offset(int key) {
    return key * LATENT_WIDTH + key / 2 * 16;
}

template <int N>
struct Stage {
    uint8_t weights[N * PANEL_ROW_BYTES]; // FP16, a swizzled row for each query
    uint8_t keys[key_offset(TILE_KEYS)];
    float shrinks[TILE_QUERIES]; // what the sums are multiplied by first, if `has_risen`
    alignas(256) int has_risen;
};

template <int N>
struct Notes {
    float4 by_warp[N];
    float offsets[N];           // the scorer's, by column
    float inverse_totals[2][N]; // of even and odd spans
};

template <int N>
struct Tiles : LatentRing<N, sizeof(Stage<N>), 3> {
    static_assert(sizeof(Stage<N>) % 1024 == 0);
    static constexpr int SHARED_BYTES = Tiles::BYTES + sizeof(Notes<N>);
    using KeyShare = Share<TILE_KEYS, WARPGROUP / TILE_KEYS>;

    __device__ uint32_t weights() const { return this->stage_start(); }
    __device__ uint32_t keys() const { return weights() + offsetof(Stage<N>, keys); }
    __device__ Stage<N> &contents() const {
        return *static_cast<Stage<N> *>(__cvta_shared_to_generic(this->stage_start()));
    }
    __device__ Notes<N> &notes() const {
        return *static_cast<Notes<N> *>(__cvta_shared_to_generic(this->base + Tiles::BYTES));
    }

    __device__ void fill_keys(const Slice &s, const KeyShare &share) const {
        const uint32_t to = keys() + key_offset(share.row(0)), barrier = this->keys_full();
        if (share.lane() != 0)
            return;
        if (share.indices[0] >= 0) {
            barrier_expect(barrier, LATENT_WIDTH);
            return copy_bytes(to, cached_latent<uint8_t>(s.layer, s.step, share.indices[0]), LATENT_WIDTH,
                              barrier, key_policy(s));
        }
#pragma unroll 4
        for (int offset = 0; offset < LATENT_WIDTH; offset += 16)
            store_shared_piece(to + offset, {});
        fence_async_proxy();
        barrier_arrive(barrier);
    }
};

// A thread has N / 4 columns, and two rows of each.
__device__ int own_column(int i) {
    return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
}

__device__ constexpr int sum_index(int i, int half) {
    return i / 2 * 4 + half * 2 + i % 2;
}

__device__ void widen(uint32_t &low, uint32_t &high, uint32_t narrow) {
    asm volatile("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
                 : "=r"(low), "=r"(high)
                 : "r"(narrow));
}

// sums = a b^T, or sums += that, in FP16. `a` is four registers.
template <int N, bool ADDS>
__device__ void multiply(float (&sums)[N / 2], const uint32_t *a, uint64_t b) {
    if constexpr (N == 64)
        WGMMA(64, "k16.f32.f16.f16", 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, 0", "r"(a[0]), "r"(a[1]),
              "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADDS}));
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {" NAMES_16
                     ",%16,%17,%18,%19,%20,%21,%22,%23}, {%24, %25, %26, %27}, %28, %29, 1, 1, 0;"
                     : SUMS_16(0), SUMS_8(16)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{ADDS}));
}

__device__ bool barrier_has_passed(uint32_t barrier, int parity) {
    int passed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
    return passed;
}

__device__ bool any_scorer(bool holds) {
    int any;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p;}"
                 : "=r"(any)
                 : "r"(int{holds}), "n"(SCORERS_BARRIER), "n"(WARPGROUP)
                 : "memory");
    return any;
}

// Its rows are a tile's keys.
template <int N>
struct Scorer {
    static constexpr int COLUMNS = N / 4;
    using Columns = float[COLUMNS];
    Tiles<N> &tiles;
    float scale;
    float scores[N / 2];
    Columns offsets, totals; // LIFT - top, and the sum of this thread's weights
    uint32_t unsent = 0;     // the barrier of weights that the adders have not been told of

    __device__ void send_weights() {
        if (unsent)
            barrier_arrive(unsent);
        unsent = 0;
    }

    // The last tile's weights are sent late, so that the tensor cores have work while this one's are made.
    __device__ void make_scores() {
        constexpr int SENDING_PANEL = TILE_PANELS - 2;
        if (!barrier_has_passed(tiles.keys_full(), tiles.lap)) {
            send_weights();
            barrier_wait(tiles.keys_full(), tiles.lap);
        }
        __syncwarp();
        const uint32_t keys = tiles.keys() + key_offset(tile_row(0)) + threadIdx.x % 4 * 16;
        uint4 upper = load_shared_piece(keys), lower = load_shared_piece(keys + key_offset(8));
#pragma unroll
        for (int panel = 0; panel < TILE_PANELS; panel++) {
            const uint32_t words[] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
            uint32_t a[16];
            if (panel >= 2)
                wgmma_wait<1>();
#pragma unroll
            for (int i = 0; i < 8; i++)
                widen(a[i / 2 * 4 + i % 2], a[i / 2 * 4 + i % 2 + 2], words[i]);
            if (panel + 1 < TILE_PANELS) {
                upper = load_shared_piece(keys + (panel + 1) * PANEL);
                lower = load_shared_piece(keys + (panel + 1) * PANEL + key_offset(8));
            }
            pin_operands(a);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                const uint64_t b = tile_at(tiles.queries(), panel * tiles.QUERY_PANEL_BYTES + step * 32);
                panel + step ? multiply<N, true>(scores, a + 4 * step, b) : multiply<N, false>(scores, a, b);
            }
            wgmma_commit();
            if (panel == SENDING_PANEL)
                send_weights();
        }
        wgmma_wait<0>();
        pin_registers(scores);
    }

    __device__ void mask(const Slice &s, const Span &span, int first_key) {
        if (first_key + TILE_KEYS <= span.first_seen)
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int key = first_key + tile_row(half);
            const int first_to_see =
                key < span.n_keys ? (key - span.first_seen + 1) * s.queries_per_key - span.lead : N;
#pragma unroll
            for (int i = 0; i < COLUMNS; i++)
                if (own_column(i) < first_to_see)
                    scores[sum_index(i, half)] = -INFINITY;
        }
    }

    __device__ float own_best(int i) const {
        return fmaxf(scores[sum_index(i, 0)], scores[sum_index(i, 1)]);
    }

    // Gives thread i the join of all values of column i.
    template <class Value, class Join>
    __device__ float join_columns(Value value, Join join) const {
        Columns x;
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            x[i] = value(i);
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                x[i] = join(x[i], __shfl_xor_sync(WHOLE_WARP, x[i], distance));
        }
        float *own = &tiles.notes().by_warp[own_column(0)].x + threadIdx.x / 32;
        if (threadIdx.x % 32 < 4)
#pragma unroll
            for (int i = 0; i < COLUMNS; i++)
                own[(i / 2 * 8 + i % 2) * 4] = x[i];
        sync_named(SCORERS_BARRIER, WARPGROUP);
        const float4 parts = tiles.notes().by_warp[min(threadIdx.x, N - 1)];
        return join(join(parts.x, parts.y), join(parts.z, parts.w));
    }

    // All tops rise if one must.
    __device__ void raise_tops() {
        float highest[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int i = 0; i < COLUMNS; i++)
            highest[i % 2] = fmaxf(highest[i % 2], fmaf(own_best(i), scale, offsets[i]));
        const bool rises = any_scorer(fmaxf(highest[0], highest[1]) > LIFT + SLACK);
        if (threadIdx.x == 0)
            tiles.contents().has_risen = rises;
        if (!rises)
            return;
        const float best =
            join_columns([&](int i) { return own_best(i); }, [](float a, float b) { return fmaxf(a, b); });
        float *shrinks = tiles.contents().shrinks, *new_offsets = tiles.notes().offsets;
        if (threadIdx.x < N) {
            const float old = new_offsets[threadIdx.x], offset = fminf(old, LIFT - scale * best);
            new_offsets[threadIdx.x] = offset;
            shrinks[threadIdx.x] = quick_exp2(offset - old);
        }
        sync_named(SCORERS_BARRIER, WARPGROUP);
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) {
            offsets[i] = new_offsets[own_column(i)];
            totals[i] *= shrinks[own_column(i)];
        }
    }

    __device__ uint32_t weigh_pair(int i, int half) {
        const float even = quick_exp2(fmaf(scores[sum_index(i, half)], scale, offsets[i]));
        const float odd = quick_exp2(fmaf(scores[sum_index(i + 1, half)], scale, offsets[i + 1]));
        totals[i] += even;
        totals[i + 1] += odd;
        return pack_clamped_fp16(even, odd);
    }

    __device__ void store_weights() {
        const int lane = threadIdx.x % 32;
        const uint32_t to =
            tiles.weights() + swizzled_chunk(lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
#pragma unroll
        for (int i = 0; i < COLUMNS; i += 4) {
            const uint32_t pairs[] = {weigh_pair(i, 0), weigh_pair(i, 1), weigh_pair(i + 2, 0),
                                      weigh_pair(i + 2, 1)};
            store_fragments_transposed(to + i * 4 * PANEL_ROW_BYTES, pairs);
        }
        unsent = tiles.weights_full();
    }

    // A query that saw no key has a mean of 0, and no weight.
    __device__ void finish_span(const Slice &s, const Span &span) {
        const float total =
            join_columns([&](int i) { return totals[i]; }, [](float a, float b) { return a + b; });
        if (threadIdx.x < span.n_queries)
            *s.vectors[span.first_mean + threadIdx.x].log_total() =
                __log2f(total) - tiles.notes().offsets[threadIdx.x];
        if (threadIdx.x < N)
            tiles.notes().inverse_totals[tiles.n_spans & 1][threadIdx.x] =
                total == 0 ? 0 : __fdividef(1, total);
        sync_named(SPAN_BARRIER, 3 * WARPGROUP);
    }

    __device__ void run_span(const Slice &s, const Span &span) {
#pragma unroll
        for (int i = 0; i < COLUMNS; i++)
            offsets[i] = -NO_SCORE, totals[i] = 0;
        if (threadIdx.x < N)
            tiles.notes().offsets[threadIdx.x] = -NO_SCORE;
        barrier_wait(tiles.queries_full(), tiles.n_spans & 1);
        fence_async_proxy();
        for (int tile = span.first_tile; tile < span.end_tile; tile++, tiles.advance()) {
            make_scores();
            mask(s, span, tile * TILE_KEYS);
            raise_tops();
            if (tile == span.end_tile - 1 && threadIdx.x == 0)
                barrier_arrive(tiles.queries_empty());
            store_weights();
        }
        send_weights();
        finish_span(s, span);
    }
};

// A warp has 64 dimensions. Each 16 are its rows in one product, the even ones first.
template <int N>
struct Adder {
    static constexpr int PRODUCTS = 4;
    Tiles<N> &tiles;
    float sums[PRODUCTS][N / 2];

    __device__ static int warp() { return threadIdx.x / 32 - WARPGROUP / 32; }

    __device__ void pin() {
#pragma unroll
        for (auto &product : sums)
            pin_registers(product);
    }

    __device__ void scale_columns(const float *factors) {
#pragma unroll
        for (int i = 0; i < N / 4; i += 2) {
            const float2 pair = *reinterpret_cast<const float2 *>(factors + own_column(i));
#pragma unroll
            for (int j = 0; j < 4 * PRODUCTS; j++)
                sums[j / 4][2 * i + j % 4] *= j % 2 ? pair.y : pair.x;
        }
    }

    // The registers hold the operands of three products at a time.
    __device__ void add_latents() {
        constexpr int N_STEPS = TILE_KEYS / 16 * PRODUCTS;
        const int lane = threadIdx.x % 32;
        const uint32_t latents = tiles.keys() + key_offset(lane % 16) + warp() * PANEL + lane / 16 * 16;
        uint32_t words[4];
        load_fragments_transposed(words, latents);
        pin();
#pragma unroll
        for (int step = 0; step < N_STEPS; step++) {
            uint32_t a[4];
            if (step >= 3)
                wgmma_wait<2>();
#pragma unroll
            for (int i = 0; i < 2; i++)
                widen(a[2 * i], a[2 * i + 1], __byte_perm(words[step % 2 * 2 + i], 0, 0x3120));
            if (const int next = step + 1; next % 2 == 0 && next < N_STEPS)
                load_fragments_transposed(words,
                                          latents + key_offset(next / PRODUCTS * 16) + next % PRODUCTS * 16);
            pin_operands(a);
            wgmma_fence();
            multiply<N, true>(sums[step % PRODUCTS], a, tile_at(tiles.weights(), step / PRODUCTS * 32));
            wgmma_commit();
        }
        wgmma_wait<0>();
        pin();
    }

    __device__ void store_means(const Slice &s, const Span &span) const {
        uint4 *to = s.vectors[span.first_mean].pieces + warp() * PANEL / 8 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            const auto pair = [&](int j) {
                return pack_bf16(sums[j][sum_index(i, 0)], sums[j][sum_index(i, 1)]);
            };
            if (own_column(i) < span.n_queries)
                to[own_column(i) * (LATENT_WIDTH / 8)] = {pair(0), pair(1), pair(2), pair(3)};
        }
    }

    __device__ void run_span(const Slice &s, const Span &span) {
        memset(sums, 0, sizeof sums);
        for (int n_left = span.end_tile - span.first_tile; n_left > 0; n_left--, tiles.advance()) {
            barrier_wait(tiles.weights_full(), tiles.lap);
            fence_async_proxy();
            if (tiles.contents().has_risen)
                scale_columns(tiles.contents().shrinks);
            add_latents();
            tiles.release();
        }
        sync_named(SPAN_BARRIER, 3 * WARPGROUP);
        scale_columns(tiles.notes().inverse_totals[tiles.n_spans & 1]);
        store_means(s, span);
    }
};

template <int N>
__global__ __launch_bounds__(4 * WARPGROUP, 1) void latent_attend(const __grid_constant__ Slice s) {
    extern __shared__ __align__(1024) char shared[];
    Tiles<N> tiles = {{shared_address(shared)}};
    tiles.begin(TILE_KEYS);
    // The scorer keeps the 128 that it starts with.
    constexpr int ADDER_REGISTERS = N == TILE_QUERIES ? 176 : 160,
                  FILLER_REGISTERS = 3 * 128 - 2 * ADDER_REGISTERS;
    const int role = warpgroup_index();
    if (role == 0) {
        for (SpanWalk walk(s); walk.advance(s); tiles.n_spans++)
            Scorer<N>{tiles, s.layer.score_scale * float{M_LOG2E}}.run_span(s, walk.span);
    } else if (role < 3) {
        grow_registers<ADDER_REGISTERS>();
        for (SpanWalk walk(s); walk.advance(s); tiles.n_spans++)
            Adder<N>{tiles}.run_span(s, walk.span);
    } else {
        shrink_registers<FILLER_REGISTERS>();
        fill_tiles(s, tiles);
    }
}

template <int N>
void launch_tiles_of(CudaDevice *d, const Slice &s) {
    launch(d, latent_attend<N>, {dim3(s.n_teams * s.team_size), 4 * WARPGROUP, Tiles<N>::SHARED_BYTES}, s);
}

} // namespace

void launch_latent_attend_fp8(CudaDevice *d, const Slice &s) {
    (s.tile_queries == TILE_QUERIES ? launch_tiles_of<TILE_QUERIES> : launch_tiles_of<SHORT_TILE_QUERIES>)(d,
                                                                                                           s);
}
