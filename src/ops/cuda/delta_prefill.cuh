// Gated DeltaNet for prefills, in chunks. With G the log decay summed from a chunk's start, and S the state
// there:
//
//   A = strictly lower part of beta_i (k_i . k_j) exp(G_i - G_j)
//   solver = (I + A)^-1 diag(beta)                  scores = lower part of (q_i . k_j) exp(G_i - G_j)
//   U = solver (V - diag(exp G) K S)                out = diag(exp G) Q S + scores U
//   next S = exp(G_last) S + K^T diag(exp(G_last - G)) U
//
// delta_chunks.cu makes all that does not depend on S, for all chunks at once. delta_scan.cu then carries S
// through them. A chunk is cut short at a checkpoint or at the sequence's end, and filled up with rows of
// zeros that neither decay nor change the state.
//
// Sums and the state are FP32, and operands FP16. That is as fast as BF16 and eight times as exact, which
// counts when keys are alike and large terms cancel. No operand is above 1 but those of the size of V.
//
// With a decay for each key channel, the factors exp(..) move inside the sums over channels. Then
// delta_channel_chunks.cu gives the scan queries and keys that already hold them.
#pragma once
#include "ops/cuda/delta.cuh"

#include <cuda_fp16.h>

constexpr int CHUNK = 64;
constexpr int WARPGROUP = 128;

// A warpgroup's 64 x 64 sums. Warp w holds rows 16w on; pair p of lane i lies at row i / 4 + 8 (p % 2) and
// columns 8 (p / 2) + 2 (i % 4). Packed to FP16, four pairs are the left operand of one step.
using Sums = float[32];
constexpr int SUM_PAIRS = 16;

// Starts sums = a[64 x 16] b, plus the old sums if `adds`. The tile b is stored [64][16], or [16][64] if
// TRANSPOSED.
template <bool TRANSPOSED = false>
__device__ inline void start_product(Sums &s, const uint32_t *a, uint64_t b, bool adds) {
#define FOUR(use, i) use(s[i]), use(s[i + 1]), use(s[i + 2]), use(s[i + 3])
#define SIXTEEN(use, i) FOUR(use, i), FOUR(use, i + 4), FOUR(use, i + 8), FOUR(use, i + 12)
#define PRODUCT(use, keeps_sums)                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"                                        \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18,"    \
                 " %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"                        \
                 " {%32, %33, %34, %35}, %36, " #keeps_sums ", 1, 1, %37;"                                   \
                 : SIXTEEN(use, 0), SIXTEEN(use, 16)                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED))
    // Sums that are overwritten must not look like inputs, or they hold registers all through a loop.
    if (adds)
        PRODUCT("+f", 1);
    else
        PRODUCT("=f", 0);
#undef PRODUCT
#undef SIXTEEN
#undef FOUR
}

// [CHUNK][DELTA_HEAD] in FP16, as two swizzled halves of 64 columns. It is 1024-aligned in shared memory.
struct HeadTile {
    static constexpr int ROW_BYTES = 128, HALF_BYTES = CHUNK * ROW_BYTES;
    char bytes[2 * HALF_BYTES];

    __device__ char *at(int row, int column) {
        return bytes + column / 64 * HALF_BYTES + row * ROW_BYTES + (column % 64 * 2 ^ row % 8 * 16);
    }

    // As wgmma's right operand: 16 columns of all rows; and, transposed, 16 rows of one half.
    __device__ uint64_t columns(int step) const {
        return start() + (step / 4 * HALF_BYTES + step % 4 * 32) / 16;
    }
    __device__ uint64_t rows(int step, int half) const {
        return start() + (half * HALF_BYTES + step * 16 * ROW_BYTES) / 16;
    }
    __device__ uint64_t start() const { return swizzled_tile(shared_address(bytes)); }
};

// [CHUNK][CHUNK] in FP16, as 8 x 8 blocks, each of which a warp writes with one word from each lane.
struct SquareTile {
    uint32_t blocks[CHUNK / 8][CHUNK / 8][32];

    // The place of a pair of this thread's Sums.
    __device__ uint32_t &pair(int p) { return blocks[threadIdx.x / 32 * 2 + p % 2][p / 2][threadIdx.x % 32]; }

    __device__ __half &at(unsigned row, unsigned column) {
        return reinterpret_cast<__half *>(blocks[row / 8][column / 8])[row % 8 * 8 + column % 8];
    }

    // As wgmma's right operand: 16 columns of all rows.
    __device__ uint64_t columns(int step) const {
        const uint64_t strides = sizeof blocks[0][0] / 16 << 16 | sizeof blocks[0] / 16 << 32;
        return (((shared_address(blocks) & 0x3ffff) >> 4) | strides) + step * 2 * sizeof blocks[0][0] / 16;
    }
};

// What a chunk leaves in scratch memory for each key head and for each value head.
struct KeyTiles {
    HeadTile q, k;
};

// By channel, q and k are multiplied by exp(G).
struct ChannelKeyTiles : KeyTiles {
    HeadTile k_to_end;       // k exp(G_last - G)
    float decay[DELTA_HEAD]; // exp(G_last)
};

struct ValueTiles {
    HeadTile v;
    SquareTile solver, scores;
    float from_start[CHUNK], to_end[CHUNK]; // exp(G) and exp(G_last - G), unless by channel
};

// Rows of one sequence that one scan covers. The state goes to the slot after each piece.
struct Piece {
    char *slot; // NULL for padding
    int first_row, n_rows, position;
    int n_before; // the sequence's rows in earlier pieces of this step
    int first_chunk, n_chunks;
    bool is_last;
};

struct ChunkRows {
    int start, n_rows; // within the piece
    char *checkpoint;  // a slot that gets the state after these rows, or NULL
};

// The work of one pair of launches.
struct Round {
    static constexpr int MAX_PIECES = 16, MAX_CHUNKS = 32;
    void *keys;         // [n_chunks][n_key_heads] KeyTiles or ChannelKeyTiles
    ValueTiles *values; // [n_chunks][n_value_heads]
    int n_chunks, n_pieces;
    Piece pieces[MAX_PIECES];
    ChunkRows chunks[MAX_CHUNKS];

    __device__ const Piece &piece_of(int chunk) const {
        const Piece *piece = pieces + n_pieces - 1;
        while (piece->first_chunk > chunk)
            piece--;
        return *piece;
    }
};

// These read the plain form of the call's inputs.
void launch_delta_chunks(CudaDevice *d, const DeltaCall &call, const Round &round, Turn turn);
void launch_delta_chunks(CudaDevice *d, const ChannelCall &call, const Round &round, Turn turn);
void launch_delta_scan(CudaDevice *d, const DeltaCall &call, const Round &round);
void launch_delta_scan(CudaDevice *d, const ChannelCall &call, const Round &round);

template <class T>
__device__ T &aligned_shared() {
    extern __shared__ char unaligned[];
    return *reinterpret_cast<T *>(unaligned + (-shared_address(unaligned) & 1023));
}

template <class T>
constexpr int ALIGNED_SHARED_BYTES = sizeof(T) + 1024;

__device__ inline uint32_t pack_fp16(float low, float high) {
    const __half2 pair = __floats2half2_rn(low, high);
    return *reinterpret_cast<const uint32_t *>(&pair);
}

__device__ inline float2 unpack_fp16(uint32_t bits) {
    return __half22float2(*reinterpret_cast<const __half2 *>(&bits));
}

// Good to 11 bits of x, which is enough for what is then rounded to FP16.
__device__ inline float4 quick_silu(float4 x) {
    const auto one = [](float half) { return fmaf(half, quick_tanh(half), half); };
    return {one(0.5f * x.x), one(0.5f * x.y), one(0.5f * x.z), one(0.5f * x.w)};
}
