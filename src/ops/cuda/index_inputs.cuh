// Makes a row's cached key and its queries. A warp takes one vector, and lane i its dimensions 4i to 4i + 3.
// Every rounding is spelled out, so that no kernel contracts these sums otherwise than another.
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/index.cuh"

namespace indexer {

constexpr float KEY_FLOOR = 1e-4f, QUERY_FLOOR = 1e-10f;

struct Inputs {
    RowReader queries, keys, head_weights;
};

using QueryLoad = RowSpot::Load<1, MAX_PARTS>;

// Turns one pair of dimensions.
struct Turn {
    float cosine = 1, sine = 0;

    __device__ Turn(const index_layer &layer, int position, int pair) {
        if (!layer.inv_freq || position < 0 || 2 * pair >= layer.rotary_dim)
            return;
        // Angles reach a million, so whole turns come off in double precision.
        const double turns = __dmul_rn(__fmul_rn(position, __ldg(layer.inv_freq + pair)), 0.5 / M_PI);
        sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
        cosine = __fmul_rn(cosine, layer.rotary_scale);
        sine = __fmul_rn(sine, layer.rotary_scale);
    }

    __device__ void apply(float &even, float &odd) const {
        const float turned = fmaf(even, cosine, -__fmul_rn(odd, sine));
        odd = fmaf(odd, cosine, __fmul_rn(even, sine));
        even = turned;
    }
};

// The least power of two that brings the warp's values and `least` within FP8_MAX. NaN if one is not finite.
__device__ inline float power_of_two_scale(float4 v, float least) {
    auto size = [](float x) { return __float_as_uint(x) & 0x7fffffffu; };
    const unsigned own = max(max(size(v.x), size(v.y)), max(size(v.z), size(v.w)));
    const unsigned largest = max(__reduce_max_sync(WHOLE_WARP, own), size(least));
    // 448 is 1.75 * 2^8, and any larger fraction carries into the exponent.
    return largest >= size(INFINITY) ? NAN : __uint_as_float(((largest + 0x1fffff) & 0x7f800000) - (8 << 23));
}

// Stores the lane's values in the cache's format, and returns their scale.
__device__ inline float store_rounded(void *to, float4 v, dtype type, float least) {
    if (type != DT_FP8) {
        *static_cast<uint2 *>(to) = pack_bf16(v);
        return 1;
    }
    const float scale = power_of_two_scale(v, least);
    *static_cast<uint32_t *>(to) = __nv_fp8x4_e4m3(v * __frcp_rn(scale)).__x;
    return scale;
}

__device__ inline float4 layer_norm(float4 v, float4 weight, float4 bias, float eps) {
    const float sum = warp_sum(v.x + v.y + (v.z + v.w));
    auto centred = [&](float x) { return fmaf(sum, -1.0f / DIM, x); };
    v = {centred(v.x), centred(v.y), centred(v.z), centred(v.w)};
    const float squares = warp_sum(fmaf(v.x, v.x, fmaf(v.y, v.y, fmaf(v.z, v.z, __fmul_rn(v.w, v.w)))));
    v = v * __frsqrt_rn(fmaf(squares, 1.0f / DIM, eps));
    return {fmaf(v.x, weight.x, bias.x), fmaf(v.y, weight.y, bias.y), fmaf(v.z, weight.z, bias.z),
            fmaf(v.w, weight.w, bias.w)};
}

// Making one reads only the batch's tables.
struct RowInputs {
    static constexpr int NO_ROW = -1; // like padding, it writes nothing
    int row;
    RowPlace place;
    Turn low, high;

    __device__ RowInputs(const Work &w, int at)
        : row(at), place(at == NO_ROW ? RowPlace{} : find_row(w.step, at)),
          low(w.layer, place.n_keys - 1, 2 * lane_index()),
          high(w.layer, place.n_keys - 1, 2 * lane_index() + 1) {}

    __device__ float4 turned(float4 v) const {
        low.apply(v.x, v.y);
        high.apply(v.z, v.w);
        return v;
    }

    __device__ void write_key(const Work &work, const Inputs &in, const KeyDeal &deal) const {
        if (place.n_keys == 0 || !deal.stores(place.n_keys - 1))
            return;
        const index_layer &layer = work.layer;
        const int lane = lane_index(), position = place.n_keys - 1;
        const int token = deal.stored_share(position % PAGE_TOKENS);
        const RowSpot spot(in.keys, row, 4 * lane);
        RowSpot::Load<1, MAX_PARTS> raw(spot);
        char *page = work.step.pool + layer.page_offset +
                     work.step.words[place.pages_at + position / PAGE_TOKENS] * work.step.page_bytes;
        const float4 weight = __ldg(reinterpret_cast<const float4 *>(layer.key_weight) + lane),
                     bias = __ldg(reinterpret_cast<const float4 *>(layer.key_bias) + lane);
        const float scale = store_rounded(page + (token * DIM + 4 * lane) * work.value_bytes(),
                                          turned(layer_norm(raw.finish(), weight, bias, layer.eps)),
                                          layer.cache_type, KEY_FLOOR);
        if (layer.cache_type == DT_FP8 && lane == 0)
            reinterpret_cast<float *>(page + deal.stored_share(PAGE_TOKENS * DIM))[token] = scale;
    }

    // await(load) returns once the load holds the product's values.
    template <class Await>
    __device__ void write_query(const Work &work, const Inputs &in, int head, Await await) const {
        float4 values = {};
        float weight = 0;
        if (head < work.layer.n_heads) {
            const RowSpot spot(in.queries, row, head * DIM + 4 * lane_index());
            QueryLoad raw(spot);
            weight = RowSpot(in.head_weights, row, head).value();
            await(raw);
            values = turned(raw.finish());
        }
        if (place.n_keys <= work.top_k)
            return;
        const int byte = 4 * lane_index() * work.value_bytes();
        uint8_t *to = work.queries + (int64_t)row * work.query_bytes() + byte / 128 * (HEADS * 128) +
                      swizzled_chunk(head, byte % 128 / 16) + byte % 16;
        const float scale = store_rounded(to, values, work.layer.cache_type, QUERY_FLOOR);
        if (lane_index() == 0)
            work.head_weights[row * HEADS + head] = weight * __frsqrt_rn(work.layer.n_heads * DIM) * scale;
    }
};

} // namespace indexer
