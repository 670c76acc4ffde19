// What the kernels of the pooled rows' indexer share. One makes the queries. Then, a wave of rows at a time,
// one scores the candidates and one selects among them.
#pragma once
#include "ops/cuda/index.cuh"
#include "ops/cuda/pooled_pages.cuh"

namespace pooled {

using indexer::HEADS;
using indexer::lane_index;
using indexer::THREADS;
using indexer::WARPS;

// An octet is the rows of a block of candidates. Every indexer scores those too, by their best row.
constexpr int OCTET = 8;
constexpr int MOST_WAVE_ROWS = 2048;

// A query is BF16, as [2 slices][HEADS][128 bytes], swizzled as wgmma reads it.
constexpr int SLICE_BYTES = HEADS * 128, QUERY_BYTES = 2 * SLICE_BYTES;

// The pooled rows that a row may choose, which are numbered by rising position.
struct Candidates {
    int count;
    bool are_listed; // or else they are all that the row sees

    __device__ int n_octets() const { return (count + OCTET - 1) / OCTET; }
};

struct Work {
    batch step;
    PagedRows keys;
    selection chosen, blocks;
    int n_blocks;
    bool makes_blocks, reads_blocks;
    // Scratch.
    uint8_t *queries;
    float *head_weights; // [rows][HEADS], as weight_place says

    // While a row sees no more blocks than are kept, its list has them all and need not be read.
    __device__ Candidates candidates(const step_seq &seq, int row) const {
        const int n_seen = seq.seat < 0 ? 0 : (seq.position + row - seq.first_row + 1) >> keys.ratio_shift;
        if (!reads_blocks || (n_seen - 1) / OCTET < n_blocks)
            return {n_seen, false};
        return {(n_blocks - 1) * OCTET + (n_seen - 1) % OCTET + 1, true};
    }

    __device__ bool needs_scores(Candidates c) const {
        return c.count > chosen.top_k || (makes_blocks && c.n_octets() > n_blocks);
    }

    // NULL unless the candidates are listed. Only after wait_for_previous.
    __device__ const int32_t *listed_blocks(Candidates c, int row) const {
        if (!c.are_listed)
            return nullptr;
        return blocks.keys +
               (int64_t)(blocks.source_rows ? __ldcg(blocks.source_rows + row) : row) * blocks.top_k;
    }
};

// Each row has room for `stride` scores and then for those of their octets. A last octet is filled with NaN.
struct Wave {
    int first_row, n_rows;
    float *values;
    int stride;

    __host__ __device__ static int64_t row_floats(int stride) { return stride + stride / OCTET; }
    __device__ float *scores(int row) const { return values + (row - first_row) * row_floats(stride); }
};

// The scores' kernel gives a lane the 32 dimensions that share a key's scale, and its operand registers are
// nibbles j and j + 4 of a word. So dimension 32 lane + 8 word + 4 half + j of a query lies in the 16-byte
// chunk 4 word + j, at byte 4 lane + 2 half. And the weights of the heads that a lane sums lie side by side.
__device__ inline int weight_place(int head) {
    return head / 2 % 4 * 8 + head / 8 * 2 + head % 2;
}

// Up to `job_rows` rows of a sequence share one read of the keys.
void launch_scores(CudaDevice *d, const Work &work, const Wave &wave, int job_rows);
void launch_select(CudaDevice *d, const Work &work, const Wave &wave);

} // namespace pooled
