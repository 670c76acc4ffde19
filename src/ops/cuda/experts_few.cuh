// One of the experts' two products, for few rows.
//
// A strip is never split between blocks, and a visit is always one of a product's 8 columns. So a row's sums
// run in one order, whatever the other rows chose.
#pragma once
#include "ops/cuda/experts_few_mxfp4.cuh"
#include "ops/cuda/experts_few_ring.cuh"
#include "ops/cuda/experts_rules.cuh"
#include "ops/cuda/pace.cuh"
#include "ops/cuda/route.cuh"
#include "ops/cuda/thread_copies.cuh"
#include "ops/cuda/wgmma.cuh"

namespace few {

// Where the first product leaves its unit's results, by route.
struct Hidden {
    void *values; // [routes][width]
    int width;    // padded as the second product's columns are
    bool are_floats;
    float *largest; // NULL, or [routes][width / 8]
    HiddenRule rule;

    __device__ void store(int start, int column, float value) const {
        if (rule.rounds)
            value = float(bf16(value));
        if (start >= 0 && are_floats)
            static_cast<float *>(values)[start + column] = value;
        else if (start >= 0)
            static_cast<bf16 *>(values)[start + column] = bf16(value);
        if (!largest)
            return;
        float most = fabsf(value);
        for (int distance = 4; distance < 32; distance *= 2)
            most = fmaxf(most, __shfl_xor_sync(WHOLE_WARP, most, distance));
        if (start >= 0 && column % 8 == 0)
            largest[(start + column) / 8] = most;
    }

    // A strip makes one group for each visit. The first warpgroup holds it, and trades it in shared memory.
    __device__ void store_groups(const int *starts, int column, float2 values, bf16 *traded) const {
        static_assert(TILE_ROWS / 2 == PACKED_GROUP);
        constexpr int BARRIER = 5, LANES = GROUP_LANES<PACKED_FP8>;
        const int first_visit = threadIdx.x % 4 * 2;
        sync_named(BARRIER, 128);
        traded[first_visit * PACKED_GROUP + column] = bf16(values.x);
        traded[(first_visit + 1) * PACKED_GROUP + column] = bf16(values.y);
        sync_named(BARRIER, 128);
        if (uniform_warp() >= GROUP * LANES / 32)
            return;
        const int start = starts[threadIdx.x / LANES];
        const uint2 rounded = round_in_groups(reinterpret_cast<const uint2 *>(traded)[threadIdx.x]);
        if (start >= 0)
            static_cast<uint2 *>(this->values)[start / 4 + threadIdx.x % LANES] = rounded;
    }
};

// Where the second product leaves its weighted results: a row's choices are its partial sums.
struct Parts {
    float *sums; // [n_chosen][SKINNY_MAX_ROWS][width]
    int width;

    __device__ int start(int row, int choice) const { return (choice * SKINNY_MAX_ROWS + row) * width; }
};

template <Values V>
struct ExpertProduct {
    // Two warpgroups take turns by strips. But MXFP4 takes so long to unpack that they halve each span.
    static constexpr bool HALVES = V == Values::MXFP4;
    static constexpr int MATH_WARPS = 8, WARPS = MATH_WARPS + MOST_SLOTS;
    static constexpr int THREADS = WARPS * 32, BLOCKS_PER_SM = HALVES ? 1 : 2;
    static constexpr int HALF_SUMS_BYTES = HALVES ? 128 * sizeof(float4) : 0;
    static constexpr int TRADED_BYTES = HALVES ? GROUP * PACKED_GROUP * sizeof(bf16) : 0;
    static constexpr int BYTES_PER_SLOT = Span<V>::SLOT_BYTES + sizeof(Note);
    TiledMatrices w;    // the first product's are paired
    TiledMatrices next; // the second's, if this is the first and their values are alike
    Inputs in;
    Hidden hidden;
    Parts parts;
    Router router; // of one chunk. Without logits, the routes are read from `chosen`
    routes chosen;
    HeldExperts held;
    bool weighs; // the routes' weights multiply this product's results, and not the other's
    int n_rows, n_chosen;
    int n_slots;
    // Blocks from this one on have only a strip of the shared expert, for a single row, and so need no
    // routes.
    int first_shared_block = INT32_MAX;
    // What each block asks for before the routes are known, of a shared expert in `w` and in `next`.
    int early_bytes[2];
    // Cycles for each span of the first lap, and before it; or 0. Pacing keeps loads in order by itself, so
    // the next kernel may then start as early as it can.
    int pace, delay;

    // Shared memory holds the slots, their notes, the second warpgroup's sums, traded groups and the plan.
    __host__ __device__ int traded_at() const { return n_slots * BYTES_PER_SLOT + HALF_SUMS_BYTES; }
    __host__ __device__ int plan_at() const { return traded_at() + TRADED_BYTES; }
    __host__ __device__ int shared_bytes() const { return plan_at() + Plan::bytes(n_rows, n_chosen); }

    __device__ Note &note_of(uint8_t *shared, int slot) const {
        return reinterpret_cast<Note *>(shared + n_slots * Span<V>::SLOT_BYTES)[slot];
    }

    __device__ void prefetch_shared(const TiledMatrices &from, int block, int bytes) const {
        const int64_t left =
            (int64_t)from.tiles_down * from.tiles_across * Span<V>::TILE_BYTES - block * bytes;
        if (bytes && left > 0 && elect_one())
            prefetch_bytes(from.tiles + from.tile_index(held.count, 0, 0) * Span<V>::TILE_BYTES - left,
                           left < bytes ? left : bytes);
    }

    // A warp takes a row. The second product loads all at once, since memory is busy.
    template <class Place>
    __device__ void find_routes(const Place &at, const Plan &plan, const Planner<THREADS> &planner,
                                int row) const {
        const int lane = threadIdx.x % 32;
        float biases[Router::PER_LANE], logits[Router::PER_LANE], gate;
        router.load_biases(biases, 0);
        const auto load_logits = [&] {
            router.load_logits(logits, row, 0);
            gate = weighs ? router.route_logit(row, router.n_experts) : 0;
        };
        if (!w.paired && row < n_rows)
            load_logits();
        const bool is_padding = __any_sync(WHOLE_WARP, row >= n_rows || router.is_padding(row));
        at.sync();
        if (w.paired)
            at.wait_for_previous();
        if (pace)
            at.let_next_start();
        if (row >= n_rows)
            return;
        if (w.paired)
            load_logits();
        int32_t *const best = planner.experts + row * n_chosen;
        if (!is_padding)
            router.rate(logits, biases, row, 0).list_best(router.n_chosen, 0, best);
        const int expert = router.routed_expert(best, is_padding);
        float weight = 1;
        if (weighs && !is_padding) {
            const float logit = Router::pick(logits, expert);
            weight = router.weigh(row, expert, expert < router.n_experts ? logit : gate);
        }
        planner.add(lane < n_chosen, row, lane, held.matrix_of(expert), weight);
    }

    template <class Place>
    __device__ void read_routes(const Place &at, const Plan &plan, const Planner<THREADS> &planner) const {
        at.sync();
        if (w.paired)
            at.wait_for_previous();
        planner.for_each_route([&](bool exists, int route, int row, int choice) {
            const int expert = exists ? __ldcg(chosen.experts + route) : NO_EXPERT;
            const float weight = exists && weighs ? __ldcg(chosen.weights + route) : 1;
            planner.add(exists, row, choice, held.matrix_of(expert), weight);
        });
    }

    // Planning borrows the slots' memory.
    template <class Place>
    __device__ void make_plan(const Place &at, const Plan &plan, uint8_t *shared, int warp) const {
        const Planner<THREADS> planner(plan, held.count, shared);
        if (at.block() >= first_shared_block) {
            planner.add(threadIdx.x < n_chosen, 0, threadIdx.x, held.count - 1, 1);
        } else if (router.logits) {
            find_routes(at, plan, planner, warp);
        } else {
            read_routes(at, plan, planner);
        }
        planner.finish(at);
        fence_async_proxy();
        at.sync();
    }

    __device__ void start_weights(const Span<V> &span, int expert, uint8_t *slot, Note &note) const {
        const int bytes = span.n_tiles(w) * Span<V>::TILE_BYTES;
        const bool scales_rows = V == Values::FP8 && w.format == SCALED_FP8_ROWS && span.ends_strip(w);
        const uint32_t full = shared_address(&note.full);
        barrier_expect(full, bytes + (scales_rows ? sizeof note.row_scales : 0));
        copy_bytes(shared_address(slot), w.tiles + (uint64_t)span.first_tile(w, expert) * Span<V>::TILE_BYTES,
                   bytes, full, policy_evict_first());
        if (scales_rows)
            copy_bytes(shared_address(note.row_scales),
                       w.scales + (expert * w.tiles_down + span.down) * TILE_ROWS, sizeof note.row_scales,
                       full);
    }

    // In order, so that the first slots are soon free again. Lane i holds span i.
    __device__ void start_first_lap(const Plan &plan, uint8_t *shared, const Span<V> &span) const {
        const int lane = threadIdx.x % 32;
        const bool exists = span.job < *plan.n_jobs;
        const int expert = plan.jobs[min(span.job, plan.n_routes() - 1)].expert;
        Pace turns = {pace};
        turns.due += delay;
#pragma unroll 1
        for (int i = 0; i < n_slots; i++) {
            turns.wait();
            if (lane == i && exists)
                start_weights(span, expert, shared + i * Span<V>::SLOT_BYTES, note_of(shared, i));
            __syncwarp();
        }
    }

    __device__ void note_results(Note &note, const Plan &plan, Visit visit, int n_visits, int down) const {
        const int lane = threadIdx.x % 32;
        const int start = w.paired ? plan.route(visit) * hidden.width + down * (TILE_ROWS / 2)
                                   : parts.start(visit.row, visit.choice) + down * TILE_ROWS;
        if (lane < GROUP) {
            note.starts[lane] = lane < n_visits ? start : -1;
            note.weights[lane] = plan.weights[plan.route(visit)];
        }
        if (lane == 0)
            note.n_columns = parts.width - down * TILE_ROWS;
    }

    // Without pacing, the kernel after the second product starts late, or its loads would hold up both
    // products' last ones.
    template <class Place>
    __device__ void wait_for_inputs(const Place &at) const {
        at.wait_for_previous();
        at.let_next_start();
    }

    template <class Place>
    __device__ void fill_slot(const Place &at, const Plan &plan, uint8_t *shared, int index,
                              Span<V> span) const {
        const int lane = threadIdx.x % 32, n_jobs = plan.count_jobs();
        uint8_t *const slot = shared + index * Span<V>::SLOT_BYTES;
        Note &note = note_of(shared, index);
        bool has_waited = w.paired && at.block() < first_shared_block;
        for (int lap = 0; span.job < n_jobs; span = {at, w, (unsigned)(index + ++lap * n_slots)}) {
            const Job job = plan.jobs[span.job];
            float of_weights = 1;
            if (V == Values::FP8 && w.format == SCALED_FP8_BLOCKS && lane / 16 < span.n_tiles(w))
                of_weights = __ldg(w.scales + (2 * span.first_tile(w, job.expert) + lane / 8));
            const Visit visit = plan.visits[job.first_visit + min(lane % GROUP, job.n_visits - 1)];
            const InputCopy<V> inputs = {in,
                                         w.paired ? visit.row : plan.route(visit),
                                         __shfl_sync(WHOLE_WARP, (int)job.n_visits, 0),
                                         span.across,
                                         span.n_tiles(w),
                                         slot + Span<V>::BYTES};
            if (lap) {
                barrier_wait(shared_address(&note.empty), ~lap & 1);
                if (elect_one())
                    start_weights(span, job.expert, slot, note);
            }
            if (span.ends_strip(w))
                note_results(note, plan, visit, job.n_visits, span.down);
            if (!has_waited)
                wait_for_inputs(at);
            has_waited = true;
            const float of_inputs = V == Values::FP8 && !w.paired ? inputs.quantise() : inputs.start_copies();
            if (V == Values::FP8)
                (&note.scales[lane / 16][lane % GROUP / 2].x)[lane / 8 % 2 * 2 + lane % 2] =
                    of_weights * of_inputs;
            finish_copies();
            fence_async_proxy();
            barrier_arrive(shared_address(&note.full));
        }
    }

    template <class Place>
    __device__ void clear_absent(const Place &at, const Plan &plan, int warp) const {
        wait_for_inputs(at);
        for (int route = at.block(); route < plan.n_routes(); route += at.n_blocks()) {
            if (!plan.is_absent[route])
                continue;
            float *part = parts.sums + parts.start(route / n_chosen, route % n_chosen);
            for (int i = warp * 32 + threadIdx.x % 32; i < parts.width / 4; i += MOST_SLOTS * 32)
                reinterpret_cast<float4 *>(part)[i] = {};
        }
    }

    // Adds this warpgroup's share of a span.
    __device__ void multiply(float4 &sums, const uint8_t *slot, const Note &note, int half,
                             int n_tiles) const {
        const uint32_t x = shared_address(slot) + Span<V>::BYTES;
        float parts[2][4] = {};
        if constexpr (V == Values::MXFP4) {
            add_mxfp4_tiles(parts[0], slot + half * (Span<V>::BYTES / 2), n_tiles - 2 * half,
                            x + half * (GROUP * Span<V>::INPUT_ROW_BYTES / 2));
            sums = sums + float4{parts[0][0], parts[0][1], parts[0][2], parts[0][3]};
        } else {
            float4 scales[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
#pragma unroll
            for (int i = 0; i < 2; i++)
                start_tile_product<GROUP, V == Values::FP8>(
                    parts[i], shared_address(slot) + i * (Span<V>::BYTES / 2), x, i * INPUT_TILE_BYTES);
#pragma unroll
            for (int i = 0; V == Values::FP8 && i < 2; i++)
                scales[i] = note.scales[i][threadIdx.x % 4];
            wgmma_wait<0>();
#pragma unroll
            for (int i = 0; i < 2; i++) {
                pin_registers(parts[i]);
                if (V == Values::BF16 || i < n_tiles)
                    sums = sums + float4{parts[i][0], parts[i][1], parts[i][2], parts[i][3]} * scales[i];
            }
        }
    }

    // Both of a pair of warps call it, and the first gets the total.
    __device__ void add_halves(float4 &sums, uint8_t *shared, int warp) const {
        float4 &second = reinterpret_cast<float4 *>(shared + n_slots * BYTES_PER_SLOT)[threadIdx.x % 128];
        if (warp >= 4)
            second = sums;
        sync_named(1 + warp % 4, 64);
        if (warp < 4)
            sums = sums + second;
        sync_named(1 + warp % 4, 64);
    }

    // A thread has two rows of the strip, 8 apart, for two visits.
    __device__ void store(const Note &note, float4 sums, uint8_t *shared) const {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, row = warp * 16 + lane / 4;
        const int2 starts = reinterpret_cast<const int2 *>(note.starts)[lane % 4];
        if (V == Values::FP8 && w.format == SCALED_FP8_ROWS) {
            const float upper = note.row_scales[row], lower = note.row_scales[row + 8];
            sums = sums * float4{upper, upper, lower, lower};
        }
        const float2 weights = reinterpret_cast<const float2 *>(note.weights)[lane % 4];
        if (w.paired) {
            const float2 values = hidden.rule.apply(sums, weights);
            const int column = warp * 8 + lane / 4;
            if (HALVES && hidden.rule.in_groups)
                return hidden.store_groups(note.starts, column, values,
                                           reinterpret_cast<bf16 *>(shared + traded_at()));
            hidden.store(starts.x, column, values.x);
            hidden.store(starts.y, column, values.y);
            return;
        }
        if (hidden.rule.rounds)
            sums = round_to_bf16(sums);
        const float values[] = {sums.x * weights.x, sums.y * weights.y, sums.z * weights.x,
                                sums.w * weights.y};
        const int n_columns = note.n_columns;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int start = i % 2 ? starts.y : starts.x, column = row + i / 2 * 8;
            if (start >= 0 && column < n_columns)
                parts.sums[start + column] = values[i];
        }
    }

    // These warps need no wait for the previous kernel: a slot is full only after its own warp's.
    template <class Place>
    __device__ void multiply_strips(const Place &at, const Plan &plan, uint8_t *shared, int warp) const {
        const int n_strips = plan.count_jobs() * w.tiles_down;
        int index = 0, lap = 0, turn = 0;
        for (int strip = at.block(); strip < n_strips; strip += at.n_blocks(), turn ^= !HALVES) {
            const bool owns_strip = turn == warp / 4;
            float4 sums = {};
            for (int n_tiles = w.tiles_across; n_tiles > 0; n_tiles -= Span<V>::TILES) {
                const Note &note = note_of(shared, index);
                barrier_wait(shared_address(&note.full), lap);
                if (HALVES || owns_strip)
                    multiply(sums, shared + index * Span<V>::SLOT_BYTES, note, warp / 4, n_tiles);
                if (HALVES && n_tiles <= Span<V>::TILES)
                    add_halves(sums, shared, warp);
                if (owns_strip && n_tiles <= Span<V>::TILES)
                    store(note, sums, shared);
                barrier_arrive(shared_address(&note.empty));
                if (++index == n_slots)
                    index = 0, lap ^= 1;
            }
        }
    }

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        const int warp = uniform_warp(), slot = warp - MATH_WARPS;
        if (threadIdx.x < n_slots) {
            barrier_init(shared_address(&note_of(shared, threadIdx.x).full), 1 + 32);
            barrier_init(shared_address(&note_of(shared, threadIdx.x).empty), MATH_WARPS * 32);
        }
        if (warp == WARPS - 1) {
            prefetch_shared(w, at.block(), early_bytes[0]);
            prefetch_shared(next, at.block(), early_bytes[1]);
        }
        const Span<V> first = Span<V>(at, w, threadIdx.x % 32).found_now();
        const Plan plan(shared + plan_at(), n_rows, n_chosen);
        make_plan(at, plan, shared, warp);
        // The first product has waited by now. So the second finds the routes without a wait, and its weights
        // arrive while the first still runs.
        if (w.paired)
            at.let_next_start();
        if (warp == WARPS - 1)
            start_first_lap(plan, shared, first);
        if (slot < 0)
            return multiply_strips(at, plan, shared, warp);
        if (slot < n_slots)
            fill_slot(at, plan, shared, slot, first.of_lane(slot));
        if (!w.paired)
            clear_absent(at, plan, slot);
    }
};

// For rows with more choices than a product has partial sums.
struct AddChoices {
    static constexpr int THREADS = 128, BLOCKS_PER_SM = 4;
    RowReader parts;
    float *out;

    __host__ __device__ int blocks_per_row() const { return ceil_div(parts.width, THREADS * 4); }

    template <class Place>
    __device__ void run(const Place &at, uint8_t *) const {
        const int row = at.block() / blocks_per_row();
        const int column = (at.block() % blocks_per_row() * THREADS + threadIdx.x) * 4;
        const RowSpot spot(parts, row, min(column, parts.width - 4));
        at.let_next_start();
        at.wait_for_previous();
        if (column < parts.width)
            *reinterpret_cast<float4 *>(out + row * parts.width + column) =
                RowSpot::Load<1, 16>(spot).finish();
    }
};

} // namespace few
