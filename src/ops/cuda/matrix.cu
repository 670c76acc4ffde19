// Puts stored or dummy weights on the GPU, in the layout that products read.
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/products.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/cuda/upload.h"
}

#include <cuda_fp16.h>
#include <cuda_fp8.h>

namespace {

constexpr int FILL_BLOCKS = 2048, FILL_THREADS = 256;
constexpr int64_t STAGING_BYTES = 96 << 20;
// Dummy FP8 values spread over the format's range as a quantised Gaussian's do.
constexpr float DUMMY_FP8_DEVIATION = 110;

__device__ int64_t first_index() {
    return (int64_t)blockIdx.x * FILL_THREADS + threadIdx.x;
}

// Nearly Gaussian, since the tensor cores' power draw, and so their clock, depends on the data.
template <class T>
__global__ void fill_random(T *values, int64_t count, uint64_t seed, float deviation) {
    for (int64_t i = first_index(); i < count; i += FILL_BLOCKS * FILL_THREADS) {
        const uint64_t bits = mix64(seed + i);
        const int sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        values[i] = T((sum - 2 * 0xffff) * (1.7320508f / 0x10000) * deviation);
    }
}

template <class T>
__global__ void to_bf16(bf16 *out, const T *stored, const float *scales, int rows, int cols) {
    for (int64_t i = first_index(); i < (int64_t)rows * cols; i += FILL_BLOCKS * FILL_THREADS) {
        const float scale = scales ? scales[i / cols / BAND * ceil_div(cols, BAND) + i % cols / BAND] : 1;
        out[i] = bf16(float(stored[i]) * scale);
    }
}

__global__ void to_tiles(uint8_t *out, const uint4 *stored, int rows, int cols) {
    for (int64_t i = first_index(); i < (int64_t)rows * cols / 16; i += FILL_BLOCKS * FILL_THREADS)
        *reinterpret_cast<uint4 *>(out + tiled_index(i * 16 / cols, i * 16 % cols, cols)) = stored[i];
}

const Grid FILL_GRID = {dim3(FILL_BLOCKS), FILL_THREADS, 0, 1, false};

void upload_scales(CudaDevice *d, float *to, const matrix_part &part, int cols) {
    const int n_bands = ceil_div(part.rows, BAND), per_band = ceil_div(cols, BAND);
    auto *scales = static_cast<float *>(xmalloc(sizeof(float) * n_bands * per_band));
    if (part.scale)
        dtype_to_float(scales, part.scale->data, part.scale->type, (int64_t)n_bands * per_band);
    for (int i = 0; !part.scale && i < n_bands * per_band; i++)
        scales[i] = 1 / (DUMMY_FP8_DEVIATION * sqrtf((float)cols));
    CUDA_CHECK(d, cudaMemcpyAsync(to, scales, sizeof(float) * n_bands * per_band, cudaMemcpyHostToDevice,
                                  d->stream));
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    free(scales);
}

// Stored values pass through the scratch memory, a limited number of bands at a time.
bool upload_converted(CudaDevice *d, const CudaMatrix *w, char *to, const matrix_part &part,
                      kaon_error *err) {
    const int cols = w->cols, per_band = ceil_div(cols, BAND);
    const int64_t row_bytes = (int64_t)cols * dtype_bytes(part.type);
    const int slice = max_i64(STAGING_BYTES / row_bytes / BAND, 1) * BAND;
    const int64_t scales_bytes = round_up_i64(sizeof(float) * ceil_div(part.rows, BAND) * per_band, 16);
    if (!reserve_scratch(d, scales_bytes + min_int(slice, part.rows) * row_bytes, err))
        return false;
    auto *scales = static_cast<float *>(d->scratch);
    void *stored = static_cast<char *>(d->scratch) + scales_bytes;
    if (part.type == DT_FP8 && !w->is_fp8())
        upload_scales(d, scales, part, cols);
    for (int row = 0; row < part.rows; row += slice) {
        const int n = min_int(slice, part.rows - row);
        auto *wide = reinterpret_cast<bf16 *>(to) + (int64_t)row * cols;
        CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
        if (!uploader_copy(d->uploader, stored, part.weight, row * row_bytes, n * row_bytes, err))
            return false;
        if (w->is_fp8())
            launch(d, to_tiles, FILL_GRID, (uint8_t *)to + row * row_bytes, (const uint4 *)stored, n, cols);
        else if (part.type == DT_F32)
            launch(d, to_bf16<float>, FILL_GRID, wide, (const float *)stored, nullptr, n, cols);
        else if (part.type == DT_F16)
            launch(d, to_bf16<half>, FILL_GRID, wide, (const half *)stored, nullptr, n, cols);
        else
            launch(d, to_bf16<__nv_fp8_e4m3>, FILL_GRID, wide, (const __nv_fp8_e4m3 *)stored,
                   scales + row / BAND * per_band, n, cols);
    }
    return true;
}

bool load_part(CudaDevice *d, CudaMatrix *w, int first_row, const matrix_part &part, kaon_error *err) {
    const int64_t count = (int64_t)part.rows * w->cols;
    char *to = static_cast<char *>(w->values) + (int64_t)first_row * w->cols * w->value_bytes();
    if (w->is_fp8())
        upload_scales(d, w->scales + first_row / BAND * (w->cols / BAND), part, w->cols);
    if (part.weight && part.type == DT_BF16)
        return uploader_copy(d->uploader, to, part.weight, 0, count * sizeof(bf16), err);
    if (part.weight)
        return upload_converted(d, w, to, part, err);
    const uint64_t seed = mix64(mix64(++d->n_dummy_parts));
    if (w->is_fp8())
        launch(d, fill_random<__nv_fp8_e4m3>, FILL_GRID, (__nv_fp8_e4m3 *)to, count, seed,
               DUMMY_FP8_DEVIATION);
    else
        launch(d, fill_random<bf16>, FILL_GRID, (bf16 *)to, count, seed, 1 / sqrtf((float)w->cols));
    return true;
}

bool allocate(CudaDevice *d, CudaMatrix *w, kaon_error *err) {
    if (w->cols % 8 || w->rows % 4)
        return refuse(err, "a matrix is %d x %d, and the GPU needs multiples of 4 x 8", w->rows, w->cols);
    w->bytes = (int64_t)w->rows * w->cols * w->value_bytes();
    w->values = alloc_on_device(d, w->bytes);
    if (w->is_fp8())
        w->scales = static_cast<float *>(alloc_on_device(d, sizeof(float) * w->bytes / (BAND * BAND)));
    if (!w->values || (w->is_fp8() && !w->scales))
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for a matrix of %.2f GiB",
                         to_gib(w->bytes));
    if (w->is_fp8())
        w->tiles = tiles_in_order(d, w->values, w->rows, w->cols);
    else
        w->tiles = {tile_map(d, w->values, w->value_bytes(), w->rows, w->cols,
                             (int64_t)w->cols * w->value_bytes(), BAND),
                    BAND / (int)sizeof(bf16), 0, BAND};
    return true;
}

} // namespace

WeightTiles tiles_in_order(CudaDevice *d, const void *values, int rows, int cols) {
    return {tile_map(d, values, 1, (int64_t)rows * cols / BAND, BAND, BAND, BAND), 0, BAND, cols};
}

matrix *cuda_load_matrix(device *base, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    if (!d->blas && !(d->blas = blas_open(d, err)))
        return nullptr;
    if (!d->uploader && !(d->uploader = uploader_new(err)))
        return nullptr;
    auto *w = static_cast<CudaMatrix *>(alloc_record(d, sizeof(CudaMatrix)));
    w->cols = cols;
    w->input = cols % BAND ? FEED_PLAIN : FEED_FP8;
    for (int i = 0; i < n_parts; i++) {
        w->rows += parts[i].rows;
        if (parts[i].type != DT_FP8 || parts[i].rows % BAND)
            w->input = FEED_PLAIN;
    }
    if (!allocate(d, w, err) || (w->is_fp8() && !wide_prepare(d, err)))
        return nullptr;
    for (int i = 0, row = 0; i < n_parts; row += parts[i++].rows)
        if (!load_part(d, w, row, parts[i], err))
            return nullptr;
    d->next_waits = true;
    return w;
}
