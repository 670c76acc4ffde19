// The CUDA device's host side, as kernels' launch code sees it.
#pragma once
extern "C" {
#include "base/error.h"
}
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <jansson.h>
extern "C" {
#include "ops/step_rules.h"
}

using bf16 = __nv_bfloat16;

// Up to this many rows, a product runs in the skinny kernel and leaves partial sums for its reader to add.
constexpr int SKINNY_MAX_ROWS = 64;
constexpr int MAX_PARTS = 8;
constexpr int PART_ROOM = MAX_PARTS + 1; // experts leave a part for each choice: mostly 8, and a shared one
// A product's rows of weights, and an FP8 input's columns, share a scale in bands of this many.
constexpr int BAND = FP8_BLOCK;

// How a skinny product dealt its tiles, band after band, in equal runs to its blocks.
struct TileSplit {
    int n_blocks, n_tiles, tiles_per_band;

    __host__ __device__ int first_tile(int block) const { return block * n_tiles / n_blocks; }
    __host__ __device__ int owner(int tile) const { return ((tile + 1) * n_blocks - 1) / n_tiles; }
    __host__ __device__ int first_owner(int band) const { return owner(band * tiles_per_band); }
    __host__ __device__ int n_parts(int band) const {
        return owner((band + 1) * tiles_per_band - 1) - first_owner(band) + 1;
    }
};

struct CudaRows : activation {
    bf16 *plain;     // [rows][width]
    uint8_t *fp8;    // ROWS_INPUT: [rows][width]
    float *scales;   // ROWS_INPUT: [width / BAND][padded_rows(n_rows)]
    float *sums;     // ROWS_PRODUCT: [PART_ROOM][SKINNY_MAX_ROWS][width]; logits and scores: [rows][width]
    TileSplit split; // of the product that wrote last; n_blocks is 0 if `plain` holds the values
    // FEED_FP8_ROW, if the device quantises inputs. The scales lie like `scales`, equal along a row, so that
    // a product takes both FP8 forms alike.
    uint8_t *row_fp8;
    float *row_scales;
    bf16 *grouped; // FEED_FP8_GROUP, if the device rounds as trained: the rounded values, which BF16 holds
};

// The other forms are held as BF16.
inline bool is_fp8(feed form) {
    return form == FEED_FP8 || form == FEED_FP8_ROW;
}

// Finds a matrix's tiles, 128 rows by 128 bytes, in its tensor map.
struct WeightTiles {
    CUtensorMap map;
    int column_step, row_step, band_step;

    __device__ int column(int k) const { return k * column_step; }
    __device__ int row(int band, int k) const { return band * band_step + k * row_step; }
};

// BF16 is row-major, which cuBLASLt can read too. FP8 is padded to whole bands and lies tile after tile,
// which memory reads faster than rows. MXFP4 lies as weight_tiles.cuh says, and FP8 in small blocks as
// packed_squares.cuh does.
struct CudaMatrix : matrix {
    scaled_format format; // UNSCALED is BF16
    void *values;
    float *scales; // FP8: one for each row, or scales_per_tile for each tile's equal runs of rows
    int scales_per_tile;
    WeightTiles tiles;
    bool holds_integers; // a screen's copy: laid out like FP8, with a scale for each row

    bool is_fp8() const { return ::is_fp8(input); } // on both sides
    int value_bytes() const { return is_fp8() ? 1 : 2; }
};

__device__ inline int64_t tiled_index(int64_t row, int column, int width) {
    return ((row / BAND * (width / BAND) + column / BAND) * BAND + row % BAND) * BAND + column % BAND;
}

struct CudaDevice;

// For bytes that lie as tiled_index says.
WeightTiles tiles_in_order(CudaDevice *d, const void *values, int rows, int cols);

struct Allocation;
struct uploader;
struct Blas;
struct Branch;
struct Collectives;
struct Recorder;
struct WindowWork;

struct CudaDevice : device {
    cudaStream_t stream, copy_lanes[COPY_LANES];
    cudaEvent_t fences[2];
    int gpu; // CUDA's number for it
    int n_sms;
    int n_dummy_parts;
    kaon_error lost; // the first failure, which wait_fence reports
    // Shared by all ops: an op may use it only between its wait_for_previous and its end.
    void *scratch;
    int64_t scratch_bytes;
    bool next_waits; // the next kernel may not overlap the last one
    Allocation *allocations;
    struct uploader *uploader;
    Blas *blas;
    int *wide_arrivals;
    void *index_lasting; // the one-launch indexer's counters and mail
    Branch *branch;      // a second stream, which swaps its own stream, scratch and next_waits with these
    Recorder *recorder;  // of the stages of a one-launch layer
    bool is_recording;
    Collectives *collectives;
    WindowWork *window_work;
};

inline CudaDevice *as_cuda(device *d) {
    return static_cast<CudaDevice *>(d);
}

inline CudaRows *as_cuda(activation *rows) {
    return static_cast<CudaRows *>(rows);
}

inline const CudaMatrix *as_cuda(const matrix *w) {
    return static_cast<const CudaMatrix *>(w);
}

// The row count that products run at. Rows past the real ones hold anything.
inline int padded_rows(int n_rows) {
    return n_rows <= 8 ? 8 : n_rows <= 16 ? 16 : n_rows <= 32 ? 32 : n_rows <= 64 ? 64 : round_up(n_rows, 16);
}

// Decodes come first. The host knows where prefills start, but not how decodes share their rows.
inline int count_decode_rows(const batch &b) {
    return b.n_decodes < b.n_seqs ? b.host_seqs[b.n_decodes].first_row : b.n_rows;
}

// Records the first failure. Returns whether the call succeeded.
bool cuda_check(CudaDevice *d, cudaError_t status, const char *what);
#define CUDA_CHECK(d, call) cuda_check(d, call, #call)

// For a thread's first call to the runtime, which may be in any op that begins a step, a wait or a transfer.
void use_own_gpu(CudaDevice *d);

// Ends the stream's capture. The result lives as long as the device, and is NULL after a failure.
cudaGraphExec_t finish_graph(CudaDevice *d);

// Releases the pointer when the device closes, and returns it.
void *keep(CudaDevice *d, void *pointer, void (*release)(void *));
// Arbitrary device memory that lives as long as the device. NULL when memory is short.
void *alloc_on_device(CudaDevice *d, int64_t bytes);
// A small, zeroed block of host memory that lives as long.
void *alloc_record(CudaDevice *d, size_t bytes);
// Grows d->scratch, which moves. Only while loading.
bool reserve_scratch(CudaDevice *d, int64_t bytes, kaon_error *err);
// Zeroed device memory that lives as long as the device, for counters and the like. NULL when memory is
// short.
void *alloc_zeroed(CudaDevice *d, int64_t bytes);

// Loads libNAME.so of the CUDA release that we were built with.
void *open_toolkit_library(const char *name, kaon_error *err);

// A row-major 2D tensor for the copy engine, in boxes whose rows are 128 swizzled bytes. Out of range reads
// 0.
CUtensorMap tile_map(CudaDevice *d, const void *base, int value_bytes, int64_t rows, int64_t cols,
                     int64_t stride_bytes, int box_rows);

// Adds up a product's partial sums, if it left any, so that `plain` holds it.
void make_plain(CudaDevice *d, CudaRows *rows, int n_rows);

// Makes FEED_FP8_ROW from the plain form if `feeds` has it. An op whose blocks hold only parts of rows ends
// with this, and RowWriter writes the plain form for it.
void quantise_rows(CudaDevice *d, CudaRows *rows, unsigned feeds, int n_rows);

struct Grid {
    dim3 blocks;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
    bool overlaps = true; // may start while the kernel before it runs; see wait_for_previous
};

void launch_kernel(CudaDevice *d, const void *kernel, const Grid &grid, void **args);

template <class T>
struct Exactly {
    using type = T;
};

template <class... Params>
void launch(CudaDevice *d, void (*kernel)(Params...), const Grid &grid,
            typename Exactly<Params>::type... args) {
    void *pointers[] = {&args...};
    launch_kernel(d, reinterpret_cast<const void *>(kernel), grid, pointers);
}
