// Tiles of window attention's keys, on their way from their packed rows through registers to shared memory,
// where they are BF16. Keys that do not exist are zeros, since a weight of 0 hides no NaN.
#pragma once
#include "ops/cuda/window_rows.cuh"

#include <cuda_fp16.h>

// A tile has two sides, each with half of the dimensions of every row, laid out as AttentionTile reads them.
constexpr int SIDE_WIDTH = HEAD_WIDTH / 2, SIDE_GROUPS = SIDE_WIDTH / PACKED_GROUP;
constexpr int SIDE_PANELS = SIDE_WIDTH / PANEL;
constexpr int POOLED_BYTES = HEAD_WIDTH / 2 + HEAD_WIDTH / 16;
using SideTile = AttentionTile<SIDE_WIDTH, TILE_KEYS>;

template <int ROWS>
constexpr int SIDE_BYTES = ROWS *SIDE_WIDTH * sizeof(bf16);

// Panel i has chunk i of each group, at the place that this gives; given a place, it gives the group. So
// neither eight chunks in a row nor the same chunk of eight groups meet in a bank.
__device__ constexpr int swap_group_and_place(int either, int panel) {
    return either ^ 2 * panel;
}

template <int ROWS>
__device__ uint32_t chunk_offset(unsigned row, unsigned chunk) {
    const int panel = chunk % SIDE_PANELS, group = chunk / SIDE_PANELS;
    return group / SIDE_GROUPS * SIDE_BYTES<ROWS> + row / OCTET * SideTile::OCTET_BYTES +
           panel * SideTile::PANEL_BYTES +
           swizzled_chunk(row % OCTET, swap_group_and_place(group % SIDE_GROUPS, panel));
}

// Of eight bytes; 0 where the selector's nibble has its high bit set.
__device__ inline uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// The scale of 16 E2M1 values. A table gives each one's v as the low byte of the BF16 40 + v, and since 40
// times an E4M3 scale is exact too, so is the multiply-add that leaves v * scale.
struct FineScale {
    uint32_t scale, offset;

    __device__ explicit FineScale(float value)
        : scale(pack_bf16(value, value)), offset(multiply_pairs(scale, 0xc220c220)) {}

    __device__ uint2 widen_four(uint32_t codes, uint32_t negated) const {
        const uint32_t bytes =
            look_up_bytes(0x26242220, 0x38302c28, codes) + look_up_bytes(0x1a1c1e20, 0x08101418, negated);
        return {multiply_add_pairs(__byte_perm(bytes, 0x42, 0x4140), scale, offset),
                multiply_add_pairs(__byte_perm(bytes, 0x42, 0x4342), scale, offset)};
    }

    __device__ uint4 widen(uint32_t codes) const {
        const uint32_t negated = codes ^ 0x88888888;
        const uint2 low = widen_four(codes, negated), high = widen_four(codes >> 16, negated >> 16);
        return {low.x, low.y, high.x, high.y};
    }
};

// 32 dimensions of a packed key, or zeros.
struct PackedGroup {
    uint4 codes[2];  // FP4 needs only the first
    uint32_t scales; // the word in which they lie

    template <int CODE_BITS>
    __device__ void load(const uint8_t *key, int group, bool exists) {
        constexpr int PIECES = CODE_BITS / 4;
        const auto *all_scales = reinterpret_cast<const uint32_t *>(key + HEAD_WIDTH * CODE_BITS / 8);
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            codes[i] = exists ? __ldcg(reinterpret_cast<const uint4 *>(key) + group * PIECES + i) : uint4{};
        scales = exists ? __ldcg(all_scales + group / (2 * PIECES)) : 0;
    }

    __device__ void widen_pooled(uint4 (&chunks)[SIDE_PANELS], int group) const {
        const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(scales >> group % 2 * 16, __NV_E4M3));
        const FineScale first(both.x), second(both.y);
        chunks[0] = first.widen(codes[0].x), chunks[1] = first.widen(codes[0].y);
        chunks[2] = second.widen(codes[0].z), chunks[3] = second.widen(codes[0].w);
    }

    __device__ void widen_recent(uint4 (&chunks)[SIDE_PANELS], int group) const {
        const uint32_t scale = (scales >> group % 4 * 8 & 0xff) * 0x00800080;
        const auto pair = [&](uint32_t word, uint32_t selector) {
            return multiply_pairs(widen_fp8(__byte_perm(word, 0, selector)), scale);
        };
        const auto chunk = [&](uint32_t low, uint32_t high) {
            return uint4{pair(low, 0x1404), pair(low, 0x3424), pair(high, 0x1404), pair(high, 0x3424)};
        };
        chunks[0] = chunk(codes[0].x, codes[0].y), chunks[1] = chunk(codes[0].z, codes[0].w);
        chunks[2] = chunk(codes[1].x, codes[1].y), chunks[3] = chunk(codes[1].z, codes[1].w);
    }
};

// One of THREADS threads' share of a tile: a group on each side of some keys.
template <int THREADS>
struct KeyShare {
    static constexpr int COUNT = TILE_KEYS * SIDE_GROUPS / THREADS;
    using Places = uint32_t[COUNT];
    PackedGroup groups[COUNT][2];
    bool is_sent[COUNT]; // to the tile, by the block that makes the key

    __device__ static int group() { return threadIdx.x % SIDE_GROUPS; }
    __device__ static int key(int i) { return threadIdx.x % THREADS / SIDE_GROUPS + i * (TILE_KEYS / COUNT); }

    // It does not wait for the count of pooled rows: places past that are read, and never used.
    __device__ static void start_list(Places &places, const WindowAttention &job, const RowKeys &keys,
                                      int tile) {
        const int first = keys.first_entry(tile);
        const int32_t *list = job.chosen.keys + (int64_t)keys.list * job.chosen.top_k + first;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            places[i] =
                keys.list >= 0 && first >= 0 && first + key(i) < job.chosen.top_k ? __ldcg(list + key(i)) : 0;
    }

    template <int CODE_BITS>
    __device__ void start_key(int i, const uint8_t *row, bool exists) {
#pragma unroll
        for (int side = 0; side < 2; side++)
            groups[i][side].template load<CODE_BITS>(row, side * SIDE_GROUPS + group(), exists);
    }

    __device__ void start_pooled(const WindowAttention &job, const RowKeys &keys, int tile,
                                 const Places &places) {
        const auto *pages = reinterpret_cast<const uint8_t *>(job.b.pool + job.pooled_offset);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            start_key<4>(i,
                         pages + places[i] / PAGE_TOKENS * job.b.page_bytes +
                             places[i] % PAGE_TOKENS * POOLED_BYTES,
                         keys.first_entry(tile) + key(i) < keys.n_pooled);
    }

    __device__ void start_recent(const WindowAttention &job, const RowKeys &keys, int tile) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int index = tile * TILE_KEYS + key(i), place = keys.ring_place + index,
                      n_places = job.layer.n_ring_rows;
            const bool is_old = index < keys.n_old, exists = index < keys.n_recent;
            const int row = !is_old            ? keys.first_row + index - keys.n_old
                            : place < n_places ? place
                                               : place - n_places;
            is_sent[i] = exists && !is_old && !job.batch_keys;
            start_key<8>(i, (is_old ? job.ring_row(keys.slot, 0) : job.batch_keys) + row * KEY_BYTES,
                         exists && !is_sent[i]);
        }
    }

    template <bool IS_RECENT>
    __device__ void store_side(uint32_t tile, int side) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int offset = side * SIDE_BYTES<TILE_KEYS> + i * SIDE_BYTES<TILE_KEYS / COUNT>;
            uint4 chunks[SIDE_PANELS];
            IS_RECENT ? groups[i][side].widen_recent(chunks, group())
                      : groups[i][side].widen_pooled(chunks, group());
#pragma unroll
            for (int j = 0; j < SIDE_PANELS; j++)
                if (!IS_RECENT || !is_sent[i])
                    store_shared_piece(tile + chunk_offset<TILE_KEYS>(key(0), group() * SIDE_PANELS + j) +
                                           offset,
                                       chunks[j]);
        }
    }
};
