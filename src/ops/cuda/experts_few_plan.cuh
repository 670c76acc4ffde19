// Which experts a few rows touch, and who visits each. Every block works this out for itself.
#pragma once
#include "ops/cuda/rows.cuh"
#include "ops/cuda/wgmma.cuh"

namespace few {

constexpr int GROUP = 8;

struct alignas(2) Visit {
    uint8_t row, choice;
};

// Up to GROUP visits of one expert, which are the narrow side of its products. An expert with more has
// several jobs in a run, so that they meet its weights in L2 and all jobs cost the same.
struct alignas(4) Job {
    uint32_t expert : 16, first_visit : 12, n_visits : 4;
};

// In shared memory. The jobs go by rising expert.
struct Plan {
    int *n_jobs;
    Job *jobs;
    float *weights; // by route
    Visit *visits;
    bool *is_absent; // by route: padding, or for another rank
    int n_rows, n_chosen;

    __host__ __device__ static constexpr int bytes(int n_rows, int n_chosen) {
        return 4 + n_rows * n_chosen * (int)(sizeof(Job) + sizeof(float) + sizeof(Visit) + sizeof(bool));
    }

    __device__ Plan(uint8_t *shared, int n_rows, int n_chosen)
        : n_jobs(reinterpret_cast<int *>(shared)), jobs(reinterpret_cast<Job *>(n_jobs + 1)), n_rows(n_rows),
          n_chosen(n_chosen) {
        weights = reinterpret_cast<float *>(jobs + n_routes());
        visits = reinterpret_cast<Visit *>(weights + n_routes());
        is_absent = reinterpret_cast<bool *>(visits + n_routes());
    }

    // For a whole warp, and so that the compiler can keep what follows from it in uniform registers.
    __device__ int count_jobs() const { return __shfl_sync(WHOLE_WARP, *n_jobs, 0); }
    __device__ int n_routes() const { return n_rows * n_chosen; }
    __device__ int route(Visit visit) const { return visit.row * n_chosen + visit.choice; }
};

// Makes a plan's jobs from its routes. All of a block's THREADS take part.
template <int THREADS>
class Planner {
    struct Tally {
        uint32_t rows[2]; // a bit for each that visits the expert
        int count;        // of its visits; later, where they start
    };

    const Plan &plan;
    const int n_words;
    int *const n_listed;
    int *const jobs_of_word; // of every 32 experts
    Tally *const tallies;

    __device__ void list_jobs() const {
        const int lane = threadIdx.x % 32;
        for (int word = uniform_warp(); word < n_words; word += THREADS / 32) {
            int n_before = 0;
#pragma unroll
            for (int i = 0; i < MAX_EXPERTS / 32; i += 32)
                n_before += i + lane < word ? jobs_of_word[i + lane] : 0;
            n_before = __reduce_add_sync(WHOLE_WARP, n_before);
            if (word == n_words - 1 && lane == 0)
                *plan.n_jobs = n_before + jobs_of_word[word];
            const unsigned expert = word * 32 + lane, count = tallies[expert].count;
#pragma unroll
            for (int bit = 0; bit < 4; bit++)
                n_before += __popc(__ballot_sync(WHOLE_WARP, (count + GROUP - 1) / GROUP >> bit & 1) &
                                   ((1u << lane) - 1))
                            << bit;
            if (!count)
                continue;
            const unsigned first = tallies[expert].count = atomicAdd(n_listed, count);
#pragma unroll 1
            for (unsigned done = 0; done < count; done += GROUP)
                plan.jobs[n_before++] = {expert, first + done, min(count - done, GROUP)};
        }
    }

    // By rising row, since the blocks must agree on which visits make a job.
    __device__ void list_visits() const {
        for_each_route([&](bool exists, int route, int row, int choice) {
            if (!exists || experts[route] == NO_EXPERT)
                return;
            const Tally &tally = tallies[experts[route]];
            const uint64_t rows = (uint64_t)tally.rows[1] << 32 | tally.rows[0];
            plan.visits[tally.count + __popcll(rows & ((1ull << row) - 1))] = {(uint8_t)row, (uint8_t)choice};
        });
    }

  public:
    int32_t *const experts; // by route

    __device__ Planner(const Plan &plan, int n_experts, uint8_t *scratch)
        : plan(plan), n_words(ceil_div(n_experts, 32)), n_listed(reinterpret_cast<int *>(scratch)),
          jobs_of_word(n_listed + 1), tallies(reinterpret_cast<Tally *>(jobs_of_word + n_words)),
          experts(reinterpret_cast<int32_t *>(tallies + n_words * 32)) {
        for (int *word = n_listed + threadIdx.x; plan.n_rows > 1 && word < experts; word += THREADS)
            *word = 0;
    }

    static constexpr int MOST_SCRATCH_BYTES =
        4 * (1 + MAX_EXPERTS / 32 + SKINNY_MAX_ROWS * MAX_CHOSEN_EXPERTS) + MAX_EXPERTS * sizeof(Tally);

    // All lanes take as many turns, or the compiler would check that they have met again at every later vote.
    template <class Work>
    __device__ void for_each_route(Work work) const {
#pragma unroll 1
        for (int first = 0; first < plan.n_routes(); first += THREADS) {
            const unsigned route = first + threadIdx.x, row = route / plan.n_chosen;
            work(route < plan.n_routes(), route, row, route - row * plan.n_chosen);
        }
    }

    // A lane's route, if it `exists`, after a sync of the block. Whole warps call it.
    __device__ void add(bool exists, int row, int choice, int expert, float weight) const {
        const bool is_here = exists && expert != NO_EXPERT;
        const unsigned here = __ballot_sync(WHOLE_WARP, is_here);
        if (!exists)
            return;
        experts[row * plan.n_chosen + choice] = expert;
        plan.weights[row * plan.n_chosen + choice] = weight;
        plan.is_absent[row * plan.n_chosen + choice] = !is_here;
        if (plan.n_rows == 1) {
            if (is_here)
                plan.jobs[__popc(here & ((1u << choice) - 1))] = {(unsigned)expert, (unsigned)choice, 1};
            plan.visits[choice] = {0, (uint8_t)choice};
            if (choice == 0)
                *plan.n_jobs = __popc(here);
        } else if (is_here) {
            atomicOr(&tallies[expert].rows[row / 32], 1u << row % 32);
            if (atomicAdd(&tallies[expert].count, 1) % GROUP == 0)
                atomicAdd(jobs_of_word + expert / 32, 1);
        }
    }

    // The block must sync again before it reads the plan.
    template <class Place>
    __device__ void finish(const Place &at) const {
        if (plan.n_rows == 1)
            return;
        at.sync();
        list_jobs();
        at.sync();
        list_visits();
    }
};

} // namespace few
