// Deals a slice's tiles of keys to the teams in equal runs, however uneven its bundles are. It runs on the
// device, so that one graph serves any context.
#pragma once
#include "ops/cuda/latent_absorbed.cuh"

// A bundle's units of work are this many, for loading its queries and storing its means, and then its tiles.
constexpr int BUNDLE_OVERHEAD = 1;

// The bundle that starts at a row of the slice. It has no rows if none does.
struct Bundle {
    int n_rows = 0, n_keys = 0, first_seen = 0, lead = 0;
    const int32_t *list = nullptr;

    __device__ Bundle(const Slice &s, int row_in_slice) {
        const int row = s.first_row + row_in_slice;
        const step_seq &seq = s.step.seqs[s.step.row_seqs[row]];
        if ((row - max(seq.first_row, s.first_row)) % s.bundle_rows != 0)
            return;
        n_rows = min(min(seq.first_row + seq.n_rows, s.first_row + s.n_rows) - row, s.bundle_rows);
        if (seq.seat < 0)
            return;
        if (s.chosen.top_k) {
            wait_for_previous();
            const int64_t source = s.chosen.source_rows ? __ldcg(s.chosen.source_rows + row) : row;
            list = s.chosen.keys + source * s.chosen.top_k;
            first_seen = n_keys = __ldcg(s.chosen.counts + source);
            return;
        }
        list = s.step.words + seq.pages_at;
        first_seen = seq.position + (s.layer.sees_block ? seq.n_rows : row - seq.first_row + 1);
        n_keys = first_seen + (s.layer.sees_block ? 0 : n_rows - 1);
        if (s.share.n_ranks > 1)
            keep_own_keys(s);
    }

    __device__ void keep_own_keys(const Slice &s) {
        const int n_ranks = s.share.n_ranks, n_later_ranks = n_ranks - 1 - s.share.rank;
        lead = (first_seen + n_later_ranks) % n_ranks * s.layer.n_heads;
        first_seen = (first_seen + n_later_ranks) / n_ranks;
        n_keys = (n_keys + n_later_ranks) / n_ranks;
    }

    // Padding gets a tile too, all masked, which keeps each team's spans in one chain.
    __device__ int n_units() const {
        return n_rows > 0 ? BUNDLE_OVERHEAD + max((n_keys + TILE_KEYS - 1) / TILE_KEYS, 1) : 0;
    }
};

struct UnitDeal {
    int n_units, per_team;
    int sharer, n_sharers; // of the threads that write a bundle's spans

    __device__ void write_spans(const Slice &s, const Bundle &bundle, int row, int first_unit) const {
        const int first = first_unit + BUNDLE_OVERHEAD, end = first_unit + bundle.n_units();
        const int first_team = first / per_team, n_parts = (end - 1) / per_team - first_team + 1;
        const int n_heads = s.layer.n_heads;
        for (int team = first_team + sharer; team < first_team + n_parts; team += n_sharers) {
            const int team_first = team * per_team, team_end = min(team_first + per_team, n_units);
            s.spans[first_unit <= team_first ? team : s.n_teams + row] = {
                bundle.list,
                row * n_heads,
                bundle.n_rows * n_heads,
                max(team_first - first, 0),
                min(team_end, end) - first,
                bundle.n_keys,
                bundle.first_seen,
                bundle.lead,
                n_parts == 1 ? row * n_heads : s.part_at(team, team == first_team),
                end + BUNDLE_OVERHEAD < team_end ? s.n_teams + row + bundle.n_rows : -1};
        }
        Cut *cuts = s.cuts + (s.n_cuts() == s.n_rows ? row : first_team * s.bundle_rows);
        for (int i = sharer; i < bundle.n_rows && n_parts > 1; i += n_sharers)
            cuts[i] = {row + i, n_parts, first_team, i * n_heads};
    }
};

// A block of one warpgroup calls this. `counts` is shared memory for an integer from each thread.
__device__ inline void plan_slice(const Slice &s, int *counts) {
    const int per_thread = (s.n_rows + WARPGROUP - 1) / WARPGROUP;
    const int n_sharers = max(WARPGROUP / s.n_rows, 1), own = threadIdx.x / n_sharers,
              sharer = threadIdx.x % n_sharers;
    const int first_row = own * per_thread, end_row = min(first_row + per_thread, s.n_rows);
    int n_own = 0;
    for (int row = first_row; row < end_row; row++)
        n_own += Bundle(s, row).n_units();
    if (sharer == 0)
        counts[own] = n_own;
    __syncthreads();
    int n_units = 0, unit = 0;
    for (int i = 0; i < min(s.n_rows, WARPGROUP); i++) {
        unit = i == own ? n_units : unit;
        n_units += counts[i];
    }
    const UnitDeal deal = {n_units, (n_units + s.n_teams - 1) / s.n_teams, sharer, n_sharers};
    wait_for_previous();
    for (int team = threadIdx.x; team < s.n_teams; team += WARPGROUP)
        s.spans[team] = {.next = -1};
    for (int i = threadIdx.x; i < s.n_cuts(); i += WARPGROUP)
        s.cuts[i] = {};
    __syncthreads();
    for (int row = first_row; row < end_row; row++) {
        const Bundle bundle(s, row);
        if (bundle.n_rows > 0)
            deal.write_spans(s, bundle, row, unit);
        unit += bundle.n_units();
    }
}
