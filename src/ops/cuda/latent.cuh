// The latent cache's layout, and the forms of attention between which latent.cu chooses for each sequence.
#pragma once
#include "ops/cuda/rows.cuh"

constexpr int LATENT_RANK = 512, LATENT_ROTARY = 64, LATENT_WIDTH = LATENT_RANK + LATENT_ROTARY;

// Which positions' latents this rank stores, and where, by the rule of context_share.h.
struct ContextShare {
    static constexpr int UNIT = PAGE_TOKENS * PAGE_TOKENS; // so that no quotient within a page is off
    int rank, n_ranks, reciprocal;

    explicit ContextShare(const rank_group *g)
        : rank(g ? g->rank : 0), n_ranks(g ? g->n_ranks : 1), reciprocal(ceil_div(UNIT, n_ranks)) {}

    __device__ bool stores(int position) const { return n_ranks == 1 || position % n_ranks == rank; }
    __device__ unsigned position_of(unsigned own_key) const { return own_key * n_ranks + rank; }

    // From page * PAGE_TOKENS + position % PAGE_TOKENS. What is negative stays so.
    __device__ int key_of(int listed) const {
        return (listed & -PAGE_TOKENS) + (unsigned)listed % PAGE_TOKENS * reciprocal / UNIT;
    }
};

// A layer's share of a page is [places][LATENT_WIDTH], so a chosen key is one short read. A key is its
// page * PAGE_TOKENS + its place in the page.
template <class Stored>
__device__ inline Stored *cached_latent(const latent_layer &layer, const batch &b, unsigned key) {
    return reinterpret_cast<Stored *>(b.pool + key / PAGE_TOKENS * b.page_bytes + layer.page_offset) +
           key % PAGE_TOKENS * LATENT_WIDTH;
}

// How four of the rotary dimensions turn at a position.
struct PairTurns {
    float cosines[2] = {1, 1}, sines[2] = {};

    __device__ PairTurns(const latent_layer &layer, int position, int dim) {
#pragma unroll
        for (int i = 0; i < 2 && layer.inv_freq; i++) {
            // Angles reach a million, so whole turns come off in double precision.
            const double turns = __fmul_rn(position, __ldg(layer.inv_freq + dim / 2 + i)) * (0.5 / M_PI);
            sincospif(2 * static_cast<float>(turns - rint(turns)), &sines[i], &cosines[i]);
            sines[i] *= layer.rotary_scale;
            cosines[i] *= layer.rotary_scale;
        }
    }

    __device__ float4 apply(float4 x) const {
        return {x.x * cosines[0] - x.y * sines[0], x.y * cosines[0] + x.x * sines[0],
                x.z * cosines[1] - x.w * sines[1], x.w * cosines[1] + x.z * sines[1]};
    }
};

struct LatentWork {
    CudaRows *out;
    unsigned feeds;
    CudaRows *queries;
    const column_run *gate;  // or NULL
    const selection *chosen; // or NULL
    const latent_layer *layer;
    const batch *b;
};

// Absorbed: queries are taken into the latents' space, and all heads share each cache row. It serves any
// rows. A call takes either all the decodes or a run of prefills.
bool absorbed_prepare(CudaDevice *d, const latent_layer *layer, kaon_error *err);
void absorbed_attention(CudaDevice *d, const LatentWork &work, int first_seq, int end_seq);

// Expanded: each head gets keys and values of its own, which costs a product for each token of the context
// and then less than a third for each score. A call takes one prefill for which it pays.
bool expanded_prepare(CudaDevice *d, const latent_layer *layer, kaon_error *err);
bool expanding_pays(const CudaDevice *d, const LatentWork &work, int seq);
void expanded_attention(CudaDevice *d, const LatentWork &work, int seq);
