// Tiles of window attention's keys, which widen to BF16 on their way to shared memory. Keys that do not exist
// are zeros, since a weight of 0 hides no NaN.
#pragma once
#include "ops/cuda/cluster_copy.cuh"
#include "ops/cuda/thread_copies.cuh"
#include "ops/cuda/window_rows.cuh"

#include <cuda_fp16.h>

// A tile has two sides, each with half of the dimensions of every row, laid out as AttentionTile reads them.
constexpr int SIDE_WIDTH = HEAD_WIDTH / 2, SIDE_GROUPS = SIDE_WIDTH / PACKED_GROUP;
constexpr int SIDE_PANELS = SIDE_WIDTH / PANEL;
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

// Packed keys land here first: a tile of pooled rows, or one side of a tile of recent keys. Loads to
// registers would hold up all access to shared memory, since the L1 cache has no room for so many.
struct alignas(16) Parcel {
    struct Key {
        uint4 codes[2][SIDE_GROUPS]; // pooled: by side and group. Recent: by half of a group, and group
        union {
            uint16_t pooled_scales[2][SIDE_GROUPS];
            uint8_t recent_scales[2][SIDE_GROUPS];
        };
    } keys[TILE_KEYS];
};

__device__ inline void widen_pooled(uint4 (&chunks)[SIDE_PANELS], uint4 codes, uint32_t scales) {
    const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(scales, __NV_E4M3));
    const FineScale first(both.x), second(both.y);
    chunks[0] = first.widen(codes.x), chunks[1] = first.widen(codes.y);
    chunks[2] = second.widen(codes.z), chunks[3] = second.widen(codes.w);
}

__device__ inline void widen_recent(uint4 (&chunks)[SIDE_PANELS], const uint4 (&codes)[2],
                                    uint32_t exponent) {
    const auto pair = [&](uint32_t word, uint32_t selector) {
        return multiply_pairs(widen_fp8(__byte_perm(word, 0, selector)), exponent * 0x00800080);
    };
    const auto chunk = [&](uint32_t low, uint32_t high) {
        return uint4{pair(low, 0x1404), pair(low, 0x3424), pair(high, 0x1404), pair(high, 0x3424)};
    };
    chunks[0] = chunk(codes[0].x, codes[0].y), chunks[1] = chunk(codes[0].z, codes[0].w);
    chunks[2] = chunk(codes[1].x, codes[1].y), chunks[3] = chunk(codes[1].z, codes[1].w);
}

// Fills a row's tiles. Each of THREADS threads has a group on each side of some keys, so a warp needs no
// other.
//
// A `Target` has open(side), which returns the tile's address once that side may be written, and close(side).
template <int THREADS>
struct TileFiller {
    static constexpr int COUNT = TILE_KEYS * SIDE_GROUPS / THREADS;
    const WindowAttention &job;
    const RowKeys &keys;
    Parcel &parcel;
    uint32_t places[COUNT];

    __device__ static int group() { return threadIdx.x % SIDE_GROUPS; }
    __device__ static int key(int i) { return threadIdx.x % THREADS / SIDE_GROUPS + i * (TILE_KEYS / COUNT); }

    // It does not wait for the count of pooled rows: places past that are read, and never used.
    __device__ void start_list(int tile) {
        const int first = keys.first_entry(tile);
        const int32_t *list = job.chosen.keys + (int64_t)keys.list * job.chosen.top_k + first;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            places[i] =
                keys.list >= 0 && first >= 0 && first + key(i) < job.chosen.top_k ? __ldcg(list + key(i)) : 0;
    }

    __device__ void start_pooled(int tile) const {
        const auto *pages = reinterpret_cast<const uint8_t *>(job.b.pool + job.pooled_offset) + group() * 16;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const bool exists = keys.first_entry(tile) + key(i) < keys.n_pooled;
            const uint32_t place = exists ? places[i] : 0;
            const uint8_t *from =
                pages + place / PAGE_TOKENS * job.b.page_bytes + place % PAGE_TOKENS * sizeof(Parcel::Key);
            uint8_t *to = reinterpret_cast<uint8_t *>(parcel.keys + key(i)) + group() * 16;
#pragma unroll
            for (int offset = 0; offset < sizeof(Parcel::Key); offset += SIDE_GROUPS * 16)
                if (offset + group() * 16 < sizeof(Parcel::Key))
                    start_copy_or_zeros(to + offset, from + offset, exists);
        }
    }

    // Such a key is put in the tile by the block that makes it.
    __device__ bool is_sent(int index) const {
        return !job.batch_keys && index >= keys.n_old && index < keys.n_recent;
    }

    __device__ void start_recent(int tile, int side) const {
        const uint8_t *ring = job.ring_row(keys.slot, 0);
        const int n_made = job.batch_keys ? keys.n_recent : 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int index = tile * TILE_KEYS + key(i), place = keys.ring_place + index;
            const bool is_old = index < keys.n_old, is_made = !is_old && index < n_made;
            const int old_row = !is_old                         ? 0
                                : place < job.layer.n_ring_rows ? place
                                                                : place - job.layer.n_ring_rows;
            const uint8_t *from = (is_made ? job.batch_keys : ring) +
                                  (is_made ? keys.first_row + index - keys.n_old : old_row) * KEY_BYTES;
            const bool exists = is_old || is_made;
            Parcel::Key &to = parcel.keys[key(i)];
#pragma unroll
            for (int first = 0; first < 2 * SIDE_GROUPS; first += SIDE_GROUPS)
                start_copy_or_zeros(&to.codes[group() % 2][first / 2 + group() / 2],
                                    from + side * SIDE_WIDTH + (first + group()) * 16, exists);
            if (side == 0 && group() == 0)
                start_copy_or_zeros(to.recent_scales, from + HEAD_WIDTH, exists);
        }
    }

    // Follows start_list of the same tile, and calls it for the one that comes next.
    __device__ void start(int tile, int next_tile) {
        if (tile < keys.n_recent_tiles())
            start_recent(tile, 0);
        else if (tile < keys.n_tiles())
            start_pooled(tile);
        start_list(next_tile);
    }

    // Leaves the parcel free for the next.
    template <class Scale>
    __device__ void take_parcel(uint4 (&codes)[COUNT][2], uint32_t (&scales)[COUNT][2],
                                Scale scale_of) const {
        finish_copies();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) {
            codes[i / 2][i % 2] = parcel.keys[key(i / 2)].codes[i % 2][group()];
            scales[i / 2][i % 2] = scale_of(parcel.keys[key(i / 2)], i % 2);
        }
        __syncwarp();
    }

    __device__ static void store_group(uint32_t tile, int i, int side, const uint4 (&chunks)[SIDE_PANELS]) {
        const int offset = side * SIDE_BYTES<TILE_KEYS> + i * SIDE_BYTES<TILE_KEYS / COUNT>;
#pragma unroll
        for (int j = 0; j < SIDE_PANELS; j++)
            store_shared_piece(tile + chunk_offset<TILE_KEYS>(key(0), group() * SIDE_PANELS + j) + offset,
                               chunks[j]);
    }

    template <class Target, class Next>
    __device__ void fill_pooled(const Target &target, Next start_next) const {
        uint4 codes[COUNT][2], chunks[SIDE_PANELS];
        uint32_t scales[COUNT][2];
        take_parcel(codes, scales,
                    [](const Parcel::Key &k, int side) { return k.pooled_scales[side][group()]; });
        start_next();
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const uint32_t to = target.open(side);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                widen_pooled(chunks, codes[i][side], scales[i][side]);
                store_group(to, i, side, chunks);
            }
            target.close(side);
        }
    }

    template <class Target, class Next>
    __device__ void fill_recent(int tile, const Target &target, Next start_next) const {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            uint4 codes[COUNT][2], chunks[SIDE_PANELS];
            uint32_t scales[COUNT][2];
            take_parcel(codes, scales,
                        [&](const Parcel::Key &k, int) { return k.recent_scales[side][group()]; });
            side == 0 ? start_recent(tile, 1) : start_next();
            const uint32_t to = target.open(side);
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                widen_recent(chunks, codes[i], scales[i][0]);
                if (!is_sent(tile * TILE_KEYS + key(i)))
                    store_group(to, i, side, chunks);
            }
            target.close(side);
        }
    }

    // Fills a tile that has been started, and starts the one `step` further on.
    template <class Target>
    __device__ void fill(int tile, int step, const Target &target) {
        const auto start_next = [&] { start(tile + step, tile + 2 * step); };
        tile < keys.n_recent_tiles() ? fill_recent(tile, target, start_next)
                                     : fill_pooled(target, start_next);
    }
};
