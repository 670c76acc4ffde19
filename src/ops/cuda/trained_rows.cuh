// How kernels read and write rows on a device that rounds as trained. Widths are multiples of PACKED_GROUP.
#pragma once
#include "ops/cuda/packed_rows.cuh"

// A product's partial sums round to BF16 once they are added. Scores do not.
struct TrainedReader {
    RowReader rows;
    int first;
    bool rounds;

    explicit TrainedReader(activation *from, int first_column = 0)
        : rows(as_cuda(from)), first(first_column), rounds(!holds_floats(from)) {}
    explicit TrainedReader(const column_run &run) : TrainedReader(run.rows, run.first) {}

    // May be found before wait_for_previous.
    __device__ RowSpot spot(int row, int column) const { return {rows, row, first + column}; }

    // Cheaper than finding a spot anew.
    __device__ RowSpot below(RowSpot at, int n_rows) const {
        at.at = static_cast<const char *>(at.at) +
                (int64_t)n_rows * rows.width * (at.n_parts ? sizeof(float) : sizeof(bf16));
        return at;
    }

    __device__ float4 load4(const RowSpot &at) const {
        const float4 v = RowSpot::Load<1, 8>(at).finish();
        return rounds ? round_to_bf16(v) : v;
    }
};

struct TrainedWriter {
    bf16 *plain, *grouped; // either may be NULL
    int width;

    TrainedWriter(activation *rows, unsigned feeds)
        : plain(feeds & FEED_PLAIN ? as_cuda(rows)->plain : nullptr),
          grouped(feeds & FEED_FP8_GROUP ? as_cuda(rows)->grouped : nullptr), width(rows->width) {}

    // The eight threads of a group call this together.
    __device__ void store4(int row, int column, float4 v) const {
        const int64_t at = (int64_t)row * width + column;
        const uint2 bits = pack_bf16(v);
        if (plain)
            *reinterpret_cast<uint2 *>(plain + at) = bits;
        if (grouped)
            *reinterpret_cast<uint2 *>(grouped + at) =
                pack_bf16(pack4<PACKED_FP8>(unpack_bf16(bits)).rounded);
    }
};

// Four columns of a row of `width`, turned by `position`. The rotation's size is a multiple of 4.
__device__ inline float4 turn_end(float4 v, const end_rotation &rotation, int width, int column,
                                  int position) {
    const int pair = (column - (width - rotation.dim)) / 2;
    if (column < width - rotation.dim)
        return v;
    float2 sines, cosines;
    sincosf((float)position * __ldg(rotation.inv_freq + pair), &sines.x, &cosines.x);
    sincosf((float)position * __ldg(rotation.inv_freq + pair + 1), &sines.y, &cosines.y);
    return {v.x * cosines.x - v.y * sines.x, v.y * cosines.x + v.x * sines.x, v.z * cosines.y - v.w * sines.y,
            v.w * cosines.y + v.z * sines.y};
}
