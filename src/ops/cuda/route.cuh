// Chooses each row's experts, and then finds their weights.
//
// A warp runs this alone while all memory waits, so every instruction counts. It holds a chunk of a row in
// registers; with more chunks, each one's best go on to a second round.
#pragma once
#include "ops/cuda/float_keys.cuh"
#include "ops/cuda/hopper.cuh"
#include "ops/cuda/stage.cuh"

// A warp's candidates: number i * 32 + lane has keys[i]. Keys are 0 where there is none.
template <int N>
struct Candidates {
    uint32_t keys[N];

    __device__ static int n_before(unsigned lanes) { return __popc(lanes & ((1u << threadIdx.x % 32) - 1)); }

    __device__ int count_from(uint32_t least) const {
        int count = 0;
#pragma unroll
        for (int i = 0; i < N; i++)
            count += __popc(__ballot_sync(WHOLE_WARP, keys[i] >= least));
        return count;
    }

    // Steps down through the distinct keys. The subtraction wraps those that are passed to below the rest.
    __device__ uint32_t descend(int n_steps) const {
        uint32_t least = 0;
#pragma unroll 1
        for (int step = 0; step < n_steps; step++) {
            uint32_t below[2] = {};
#pragma unroll
            for (int i = 0; i < N; i++)
                below[i % 2] = max(keys[i] - least, below[i % 2]);
            least += __reduce_max_sync(WHOLE_WARP, max(below[0], below[1]));
        }
        return least;
    }

    // Finds the lowest key that wins, and strikes out the last of those that tie with it.
    __device__ uint32_t break_ties(int n_wanted) {
        uint32_t least = 0;
#pragma unroll 1
        for (uint32_t bit = 1u << 31; bit; bit /= 2)
            least |= count_from(least | bit) >= n_wanted ? bit : 0;
        int n_spare = n_wanted - (least + 1 ? count_from(least + 1) : 0);
#pragma unroll
        for (int i = 0; i < N; i++) {
            const unsigned ties = __ballot_sync(WHOLE_WARP, keys[i] == least);
            if (keys[i] == least && n_before(ties) >= n_spare)
                keys[i] = 0;
            n_spare -= __popc(ties);
        }
        return least;
    }

    // A plain `if` would become a branch for each candidate.
    __device__ static void store_if(bool condition, uint32_t address, uint32_t value) {
        asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.u32 [%1], %2;}" ::"r"((int)condition),
                     "r"(address), "r"(value)
                     : "memory");
    }

    // Lists the best in shared memory by rising number, counted from `first`, and their keys unless NULL.
    __device__ void list_best(int n_wanted, int first, int32_t *numbers, uint32_t *best_keys = nullptr) {
        uint32_t least = descend(n_wanted);
        if (__builtin_expect(count_from(least) != n_wanted || least == 0, 0))
            least = break_ties(n_wanted);
        int n_listed = 0;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const bool wins = keys[i] >= least;
            const unsigned winners = __ballot_sync(WHOLE_WARP, wins), place = n_listed + n_before(winners);
            store_if(wins, shared_address(numbers) + 4 * place, first + i * 32 + threadIdx.x % 32);
            if (best_keys)
                store_if(wins, shared_address(best_keys) + 4 * place, keys[i]);
            n_listed += __popc(winners);
        }
        __syncwarp();
    }
};

// Whole warps call its functions.
struct Router {
    static constexpr int PER_LANE = 8, CHUNK = 32 * PER_LANE;
    const float *logits; // [rows][width]
    const step_seq *seqs;
    const int32_t *row_seqs;
    const float *bias;
    int width, n_experts, n_chosen; // without a shared expert
    shared_place shared;
    bool sigmoid, root_softplus, renormalises;
    float scale;

    Router() = default;
    Router(const CudaRows *rows, const mixture_layer *layer, const batch *b)
        : logits(rows->sums), seqs(b->seqs), row_seqs(b->row_seqs), bias(layer->bias), width(rows->width),
          n_experts(layer->n_experts - shared_among(layer)), n_chosen(layer->n_chosen - shared_among(layer)),
          shared(layer->shared), sigmoid(layer->sigmoid), root_softplus(layer->root_softplus),
          renormalises(layer->renormalises), scale(layer->scale) {}

    __host__ __device__ int n_chunks() const { return ceil_div(n_experts, CHUNK); }
    __device__ int n_routes() const { return n_chosen + (shared != SHARED_APART); }

    // These two need no wait for the previous kernel.
    __device__ bool is_padding(int row) const { return __ldcg(&seqs[__ldcg(row_seqs + row)].seat) < 0; }

    __device__ void load_biases(float (&biases)[PER_LANE], int first) const {
#pragma unroll
        for (int i = 0, expert = first + threadIdx.x % 32; i < PER_LANE; i++, expert += 32)
            biases[i] = bias && expert < n_experts ? __ldg(bias + expert) : 0;
    }

    __device__ float logit(int row, int expert) const {
        return __ldcg(logits + (int64_t)row * width + expert);
    }

    __device__ static float logistic(float x) {
        return __fdividef(1, 1 + expf(-x));
    }

    // log(1 + t) is 2 atanh(t / (2 + t)), whose series needs none of the library's branches.
    __device__ static float root_of_softplus(float x) {
        const float t = expf(-fabsf(x)), z = __fdividef(t, 2 + t);
        float series = 0;
#pragma unroll
        for (int power = 13; power > 0; power -= 2)
            series = fmaf(series, z * z, 2.0f / power);
        float root = fmaf(series, z, fmaxf(x, 0));
        asm("sqrt.approx.f32 %0, %0;" : "+f"(root));
        return root;
    }

    __device__ static float largest_of_warp(float x) {
        return from_key(__reduce_max_sync(WHOLE_WARP, to_key(x)));
    }

    struct Softmax {
        float largest, total;

        __device__ float of(float logit) const { return __fdividef(expf(logit - largest), total); }
    };

    __device__ Softmax softmax(int row) const {
        const int lane = threadIdx.x % 32;
        float largest = -INFINITY, total = 0;
#pragma unroll 1
        for (int first = 0; first < n_experts; first += 32)
            largest = fmaxf(largest, logit(row, min(first + lane, n_experts - 1)));
        largest = largest_of_warp(largest);
#pragma unroll 1
        for (int first = 0; first < n_experts; first += 32)
            total += first + lane < n_experts ? expf(logit(row, first + lane) - largest) : 0;
        return {largest, warp_sum(total)};
    }

    // A lane's share of a chunk.
    __device__ void load_logits(float (&values)[PER_LANE], int row, int first) const {
        const int lane = threadIdx.x % 32;
        const float *from = computed_now(logits + (int64_t)row * width + first + lane);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            values[i] = i * 32 < n_experts - first - lane ? __ldcg(from + i * 32) : 0;
    }

    // A logit that is not finite beats all others, so that `weigh` comes to see it.
    __device__ Candidates<PER_LANE> rate(const float (&values)[PER_LANE], const float (&biases)[PER_LANE],
                                         int row, int first) const {
        const int n_left = n_experts - first - threadIdx.x % 32;
        float merits[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            merits[i] = values[i];
        // A softmax alone keeps the logits' order. No merit is NaN, whatever the bias holds.
        if (sigmoid) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                merits[i] = fmaxf(logistic(values[i]) + biases[i], -INFINITY);
        } else if (root_softplus) {
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                merits[i] = fmaxf(root_of_softplus(values[i]) + biases[i], -INFINITY);
        } else if (__builtin_expect(bias != nullptr, 0)) {
            const Softmax all = softmax(row);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++)
                merits[i] = fmaxf(all.of(values[i]) + biases[i], -INFINITY);
        }
        Candidates<PER_LANE> chunk;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++)
            chunk.keys[i] = (to_key(merits[i]) | -!isfinite(values[i])) & -(i * 32 < n_left);
        return chunk;
    }

    // The expert of this lane's route, once the chosen ones are listed in shared memory.
    __device__ int routed_expert(const int32_t *chosen, bool is_padding) const {
        return is_padding ? NO_EXPERT : threadIdx.x % 32 < n_chosen ? chosen[threadIdx.x % 32] : n_experts;
    }

    __device__ float route_logit(int row, int expert) const {
        return expert < n_experts || shared == SHARED_LAST_GATED ? logit(row, expert) : INFINITY;
    }

    // From a chunk that the warp holds.
    __device__ static float pick(const float (&values)[PER_LANE], int number) {
        float picked = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            const float value = __shfl_sync(WHOLE_WARP, values[i], number);
            picked = number / 32 == i ? value : picked;
        }
        return picked;
    }

    // The weight of this lane's route in a real row, from its route_logit.
    __device__ float weigh(int row, int expert, float x) const {
        const bool is_chosen = expert < n_experts;
        if (__any_sync(WHOLE_WARP, is_chosen && !isfinite(x)))
            return NAN;
        const float alone = logistic(x);
        float score = alone;
        if (root_softplus)
            score = root_of_softplus(x);
        else if (!sigmoid) // renormalising cancels a softmax's total
            score = (bias || !renormalises ? softmax(row)
                                           : Softmax{largest_of_warp(is_chosen ? x : -INFINITY), 1})
                        .of(x);
        // As in the reference: every chosen sigmoid may be 0.
        const float total = renormalises ? warp_sum(is_chosen ? score : 0) + 1e-20f : 1;
        return is_chosen ? __fdividef(score, total) * scale : alone;
    }
};

// A row of one chunk takes a warp, and a longer one a block.
struct RouteRows {
    static constexpr int WARPS = 4, THREADS = WARPS * 32, BLOCKS_PER_SM = 4;
    static constexpr int MOST_FINALISTS = MAX_EXPERTS / Router::CHUNK * MAX_CHOSEN_EXPERTS;
    struct Shared {
        uint32_t keys[MOST_FINALISTS];
        int32_t finalists[MOST_FINALISTS], chosen[MAX_CHOSEN_EXPERTS];
    };
    Router router;
    routes out;
    int n_rows;

    __host__ __device__ int rows_per_block() const { return router.n_chunks() == 1 ? WARPS : 1; }

    template <int N>
    __device__ void choose_among(Shared &s, int n_finalists) const {
        Candidates<N> finalists;
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < N; i++, at += 32)
            finalists.keys[i] = at < n_finalists ? s.keys[at] : 0;
        finalists.list_best(router.n_chosen, 0, s.chosen);
        if (threadIdx.x < router.n_chosen)
            s.chosen[threadIdx.x] = s.finalists[s.chosen[threadIdx.x]];
    }

    template <class Place>
    __device__ void run(const Place &at, uint8_t *shared) const {
        constexpr int CHUNK = Router::CHUNK;
        Shared &s = *reinterpret_cast<Shared *>(shared);
        const bool shares_row = rows_per_block() == 1;
        const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), lane = threadIdx.x % 32,
                  k = router.n_chosen;
        const int row = shares_row ? at.block() : at.block() * WARPS + warp;
        int first = shares_row ? warp * CHUNK : 0;
        float biases[Router::PER_LANE];
        at.let_next_start();
        router.load_biases(biases, first);
        const bool is_padding = __any_sync(WHOLE_WARP, row >= n_rows || router.is_padding(row));
        at.wait_for_previous();
        for (int list = warp * k; !is_padding && first < router.n_experts; list += WARPS * k) {
            float values[Router::PER_LANE];
            router.load_logits(values, row, first);
            router.rate(values, biases, row, first)
                .list_best(min(k, router.n_experts - first), first, s.finalists + list, s.keys + list);
            router.load_biases(biases, first += WARPS * CHUNK);
        }
        at.sync();
        if (shares_row ? warp > 0 : row >= n_rows)
            return;
        const int n_finalists = router.n_experts / CHUNK * k + min(k, router.n_experts % CHUNK);
        if (shares_row && !is_padding)
            n_finalists <= 64 ? choose_among<2>(s, n_finalists)
                              : choose_among<MOST_FINALISTS / 32>(s, n_finalists);
        const int expert = router.routed_expert(shares_row ? s.chosen : s.finalists + warp * k, is_padding);
        const float weight = is_padding ? 0 : router.weigh(row, expert, router.route_logit(row, expert));
        if (lane < router.n_routes()) {
            out.experts[row * router.n_routes() + lane] = expert;
            out.weights[row * router.n_routes() + lane] = weight;
        }
    }
};
