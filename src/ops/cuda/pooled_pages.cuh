// Where pooled rows and their keys lie, and how they turn.
#pragma once
#include "ops/cuda/trained_rows.cuh"

namespace pooled {

constexpr int KEY_WIDTH = 128, KEY_BYTES = KEY_WIDTH / 2 + KEY_WIDTH / PACKED_GROUP;

// One kind of packed row in a step's pages. The ratio is 1 or 2.
struct PagedRows {
    uint8_t *start;
    int64_t page_bytes;
    const int32_t *words;
    int ratio_shift, row_bytes;

    PagedRows(const batch *b, int ratio, int64_t page_offset, int bytes)
        : start(reinterpret_cast<uint8_t *>(b->pool) + page_offset), page_bytes(b->page_bytes),
          words(b->words), ratio_shift(ratio - 1), row_bytes(bytes) {}

    // As a selection lists it.
    __device__ unsigned place(int pages_at, unsigned index) const {
        const unsigned position = index << ratio_shift;
        return __ldg(words + pages_at + position / PAGE_TOKENS) * PAGE_TOKENS +
               (position % PAGE_TOKENS >> ratio_shift);
    }

    __device__ uint8_t *at(int pages_at, int index) const {
        const unsigned found = place(pages_at, index);
        return start + found / PAGE_TOKENS * page_bytes + found % PAGE_TOKENS * row_bytes;
    }
};

inline PagedRows paged_keys(const pooled_layer *layer, const batch *b) {
    return {b, layer->ratio, layer->key_page_offset, KEY_BYTES};
}

// turn_end and its rounding, with the sines found before the values have come.
struct ColumnTurn {
    float4 units;
    bool turns;

    __device__ ColumnTurn(const end_rotation &rotation, int width, int column, int position)
        : units(turn_end({1, 0, 1, 0}, rotation, width, column, position)),
          turns(column >= width - rotation.dim) {}

    __device__ float4 apply(float4 v) const {
        const float4 turned = {v.x * units.x - v.y * units.y, v.y * units.x + v.x * units.y,
                               v.z * units.z - v.w * units.w, v.w * units.z + v.z * units.w};
        return round_to_bf16(turns ? turned : v);
    }
};

} // namespace pooled
