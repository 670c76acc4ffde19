// Puts matrices and experts on the GPU. Stored weights pass through the scratch memory, many pieces at a
// time.
#include "ops/cuda/convert.cuh"
#include "ops/cuda/kernels.cuh"
#include "ops/cuda/packed_squares.cuh"
#include "ops/cuda/products.cuh"
extern "C" {
#include "base/memory.h"
#include "ops/cuda/upload.h"
#include "ops/matrix_parts.h"
#include "weights/scale_blocks.h"
}

namespace {

constexpr int64_t STAGING_BYTES = 96 << 20, ALIGNMENT = 256;
constexpr int MAX_PIECES = 256, MAX_PIECE_BANDS = 32768;

// Pieces that wait to be sent and converted. Until then their pointers are offsets in the scratch memory.
struct Batch {
    CudaDevice *d;
    const WeightTarget &target;
    WeightPiece pieces[MAX_PIECES];
    tensor_copy copies[2 * MAX_PIECES];
    int n_pieces = 0, n_copies = 0;
    int64_t end = sizeof pieces;

    void *stage(tensor_copy copy) {
        copy.to = reinterpret_cast<void *>(round_up_i64(end, ALIGNMENT));
        end = reinterpret_cast<int64_t>(copy.to) + copy.n_runs * copy.run_bytes;
        copies[n_copies++] = copy;
        return copy.to;
    }

    void *placed(const void *offset) const {
        return offset ? static_cast<char *>(d->scratch) + reinterpret_cast<int64_t>(offset) : nullptr;
    }
};

bool flush(Batch &b, kaon_error *err) {
    if (!b.n_pieces)
        return true;
    CudaDevice *d = b.d;
    if (!reserve_scratch(d, b.end, err))
        return false;
    int most_rows = 0;
    bool scales_rows = false;
    for (WeightPiece *p = b.pieces; p < b.pieces + b.n_pieces; p++) {
        p->values = b.placed(p->values), p->scales = b.placed(p->scales);
        most_rows = max_int(most_rows, p->rows);
        scales_rows |= p->wanted == SCALED_FP8_ROWS;
    }
    for (tensor_copy *copy = b.copies; copy < b.copies + b.n_copies; copy++)
        copy->to = b.placed(copy->to);
    // The last batch may still be reading the scratch memory.
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    if (b.n_copies && !uploader_copy(d->uploader, b.copies, b.n_copies, err))
        return false;
    CUDA_CHECK(d, cudaMemcpyAsync(d->scratch, b.pieces, b.n_pieces * sizeof *b.pieces, cudaMemcpyHostToDevice,
                                  d->stream));
    convert_pieces(d, b.target, static_cast<WeightPiece *>(d->scratch), b.n_pieces, most_rows, scales_rows);
    b.n_pieces = b.n_copies = 0, b.end = sizeof b.pieces;
    return true;
}

// Of that many rows as they are stored.
int64_t value_bytes(const matrix_part &part, int64_t rows, int cols) {
    return part.type == DT_MXFP4 ? rows * cols / 2 : rows * cols * dtype_bytes(part.type);
}

// Where some of a part's rows lie in its tensor, of which a rank may have only a piece.
tensor_copy stored_values(const matrix_part &part, int row, int n_rows, int cols) {
    const int64_t stride = value_bytes(part, 1, stored_width(&part, cols));
    const int64_t from = (part.first_stored_row + row) * stride + value_bytes(part, 1, part.first_stored_col);
    return {nullptr, part.weight, from, n_rows, value_bytes(part, 1, cols), stride};
}

tensor_copy stored_scales(const matrix_part &part, int row, int n_rows, int cols) {
    const scaled_format format = stored_format(&part);
    const auto [height, width] = scale_block_of(format);
    const int64_t size = format == SCALED_FP8_BLOCKS ? dtype_bytes(part.scale->type) : 1;
    const int64_t stride = ceil_div(stored_width(&part, cols), width) * size;
    const int64_t from =
        (part.first_stored_row + row) / height * stride + part.first_stored_col / width * size;
    return {nullptr, part.scale, from, ceil_div(n_rows, height), ceil_div(cols, width) * size, stride};
}

bool check_small_scales(const matrix_part &part, int cols, kaon_error *err) {
    const tensor_copy own = stored_scales(part, 0, part.rows, cols);
    const uint8_t *run = static_cast<const uint8_t *>(part.scale->data) + own.from;
    for (int64_t i = 0; i < own.n_runs; i++, run += own.stride)
        for (const uint8_t *byte = run; byte < run + own.run_bytes; byte++)
            if (*byte != MX_NAN && *byte - 127 > LARGEST_SMALL_BLOCK_EXPONENT)
                return refuse(err, "%s has a scale of 2^%d, and the GPU takes at most 2^%d", part.scale->name,
                              *byte - 127, LARGEST_SMALL_BLOCK_EXPONENT);
    return true;
}

bool add_part(Batch &b, const matrix_part &part, int matrix, int first_row, kaon_error *err) {
    const WeightTarget &t = b.target;
    if (part.weight && part.type == DT_BF16 && part.online == UNSCALED && !t.in_tiles) {
        tensor_copy whole = stored_values(part, 0, part.rows, t.cols);
        whole.to = t.values + value_bytes(part, first_row, t.cols);
        return uploader_copy(b.d->uploader, &whole, 1, err);
    }
    if (part.weight && t.format == SCALED_FP8_SMALL_BLOCKS && !check_small_scales(part, t.cols, err))
        return false;
    const int64_t fitting = part.weight ? STAGING_BYTES / value_bytes(part, BAND, t.cols) : MAX_PIECE_BANDS;
    const int most_rows = min_i64(max_i64(fitting, 1), MAX_PIECE_BANDS) * BAND;
    for (int row = 0; row < part.rows; row += most_rows) {
        const int n = min_int(most_rows, part.rows - row);
        const int64_t bytes = part.weight ? value_bytes(part, n, t.cols) : 0;
        if ((b.n_pieces == MAX_PIECES || b.end + bytes > STAGING_BYTES) && !flush(b, err))
            return false;
        WeightPiece &p =
            b.pieces[b.n_pieces++] = {part.type, DT_F32, stored_format(&part), loaded_format(&part)};
        p.rows = n, p.matrix = matrix, p.first_row = first_row + row;
        if (!part.weight) {
            p.seed = mix64(mix64(++b.d->n_dummy_parts));
            continue;
        }
        p.values = b.stage(stored_values(part, row, n, t.cols));
        if (p.stored != UNSCALED) {
            p.scale_type = part.scale->type;
            p.scales = b.stage(stored_scales(part, row, n, t.cols));
        }
    }
    return true;
}

bool allocate(CudaDevice *d, WeightTarget &t, int count, kaon_error *err) {
    const int64_t bytes = t.value_bytes + t.scale_bytes;
    // Scales apart, so that they do not take values of a round size over the allocator's step.
    t.values = static_cast<uint8_t *>(alloc_zeroed(d, t.value_bytes));
    t.scales = t.scale_bytes ? static_cast<float *>(alloc_zeroed(d, t.scale_bytes)) : nullptr;
    if (!t.values || (t.scale_bytes && !t.scales))
        return refuse_as(err, KAON_FAILED, "", "the GPU has no room for %s of %.2f GiB",
                         count ? "experts" : "a matrix", to_gib(bytes));
    // The uploader's streams do not wait for the zeros.
    CUDA_CHECK(d, cudaStreamSynchronize(d->stream));
    return true;
}

feed input_for(const device *d, const matrix_part *part, scaled_format format) {
    if (reads_groups(d, part))
        return FEED_FP8_GROUP;
    return format == SCALED_FP8_BLOCKS ? FEED_FP8 : format == SCALED_FP8_ROWS ? FEED_FP8_ROW : FEED_PLAIN;
}

// Where a device rounds as trained, TrainedWriter makes the products' inputs, and it has no form in E4M3.
bool check_input(const device *d, const matrix_part *part, scaled_format format, kaon_error *err) {
    if (!d->options.rounds_as_trained || !is_fp8(input_for(d, part, format)))
        return true;
    return refuse(err,
                  "%s is in FP8 with a scale for each %s; to round as trained, the GPU needs BF16, MXFP4 or "
                  "FP8 in blocks of 32 x 32",
                  part->weight ? part->weight->name : "a matrix",
                  format == SCALED_FP8_ROWS ? "row" : "block of 128 x 128");
}

// A dense matrix has a count of 0.
bool load(CudaDevice *d, WeightTarget &t, const matrix_part *parts, int count, int n_parts, int cols,
          kaon_error *err) {
    t = {gpu_weights_of(parts, count, n_parts, cols, d->options.quantises_inputs), cols};
    t.in_tiles = count || t.format == SCALED_MXFP4;
    if (!agree_on_groups(d, parts, max_int(count, 1) * n_parts, err) ||
        !check_input(d, parts, t.format, err) || (!d->uploader && !(d->uploader = uploader_new(err))) ||
        !allocate(d, t, count, err))
        return false;
    Batch batch = {d, t};
    for (int matrix = 0; matrix < max_int(count, 1); matrix++)
        for (int i = 0, row = 0; i < n_parts; i++, row += parts++->rows)
            if (!add_part(batch, *parts, matrix, row, err))
                return false;
    if (!flush(batch, err))
        return false;
    d->next_waits = true;
    return true;
}

} // namespace

WeightTiles tiles_in_order(CudaDevice *d, const void *values, int rows, int cols) {
    return {tile_map(d, values, 1, (int64_t)rows * cols / BAND, BAND, BAND, BAND), 0, BAND, cols};
}

matrix *cuda_load_matrix(device *base, const matrix_part *parts, int n_parts, int32_t cols, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    if (cols % 8) {
        refuse(err, "a matrix has %d columns, and the GPU needs a multiple of 8", cols);
        return nullptr;
    }
    WeightTarget t;
    if ((!d->blas && !(d->blas = blas_open(d, err))) || !load(d, t, parts, 0, n_parts, cols, err))
        return nullptr;
    auto *w = static_cast<CudaMatrix *>(alloc_record(d, sizeof(CudaMatrix)));
    *w = {{t.rows, cols, input_for(d, parts, t.format), t.value_bytes},
          t.format,
          t.values,
          t.scales,
          t.scales_per_tile};
    if (w->is_fp8())
        w->tiles = tiles_in_order(d, w->values, t.padded_rows, cols);
    else if (t.format == UNSCALED)
        w->tiles = {tile_map(d, w->values, sizeof(bf16), w->rows, cols, cols * sizeof(bf16), BAND),
                    BAND / (int)sizeof(bf16), 0, BAND};
    // Narrow products borrow the scratch memory of the wide ones.
    return skinny_prepare(w, err) && wide_prepare(d, err) ? w : nullptr;
}

expert_matrices *cuda_load_experts(device *base, const matrix_part *parts, int32_t count, int n_parts,
                                   int32_t cols, kaon_error *err) {
    CudaDevice *d = as_cuda(base);
    for (int i = n_parts; i < count * n_parts; i++)
        if (parts[i].rows != parts[i % n_parts].rows) {
            refuse(err, "expert %d differs from expert 0 in its number of rows", i / n_parts);
            return nullptr;
        }
    WeightTarget t;
    if (!load(d, t, parts, count, n_parts, cols, err))
        return nullptr;
    auto *w = static_cast<CudaExperts *>(alloc_record(d, sizeof(CudaExperts)));
    *w = {{count, t.rows, cols, input_for(d, parts, t.format)},
          {t.format, t.paired, int(t.padded_rows / TILE_ROWS), int(t.padded_cols / TILE_COLUMNS), t.values,
           t.scales}};
    return w;
}
