// A row's best keys among those that a block holds in shared memory, by the rules of select_rules.h with 12
// bits to a pass. It holds a short row whole, and of a longer one the survivors of index_select.cuh.
#pragma once
#include "ops/cuda/index_blocks.cuh"
#include "ops/select_rules.h"

#include <initializer_list>

namespace indexer {

constexpr int PASS_BITS = 12, BINS = 1 << PASS_BITS, THREAD_BINS = BINS / THREADS;
constexpr int POSITION_BITS = 32; // so a merit is just two registers
constexpr int MAX_SURVIVORS = 8192, MOST_HELD = 40 * 1024;

// By rising position.
struct Survivors {
    float scores[MAX_SURVIVORS];
    int positions[MAX_SURVIVORS];
};

struct SelectMemory {
    union {
        alignas(16) int counts[BINS + 1]; // keys whose fate is known may go to the last
        uint16_t winners[MAX_SURVIVORS];  // indices into the orders
    };
    union {
        int part_starts[THREADS];               // among the survivors of a shared row
        int32_t pages[MOST_HELD / PAGE_TOKENS]; // of a whole row
    };
    picked_bin pick;
    // A kernel that holds fewer orders may leave out the end.
    union {
        alignas(16) uint32_t orders[MOST_HELD];
        Survivors survivors;
    };
};

// The shared memory of a kernel that only selects.
struct SelectingBlock {
    static constexpr int HELD = 2 * MAX_SURVIVORS; // so that two fit an SM
    Scanner::Memory totals;
    SelectMemory own;

    static int bytes() { return sizeof(SelectingBlock) - (MOST_HELD - HELD) * sizeof(uint32_t); }
};

__device__ inline uint32_t least_order(const key_search &search) {
    return search.prefix << search.open_bits >> POSITION_BITS;
}

// The orders of scores in shared memory, filled up to whole fours with the lowest. A thread has a run of
// fours, whose length is odd so that no two lanes meet in a bank.
struct HeldOrders {
    uint4 *fours;
    int first, end;

    __device__ HeldOrders(uint32_t *orders, unsigned count) : fours(reinterpret_cast<uint4 *>(orders)) {
        const unsigned n_fours = (count + 3) / 4, length = (n_fours + THREADS - 1) / THREADS | 1;
        first = threadIdx.x * length;
        end = min(first + length, n_fours);
    }

    // Calls visit(order, index).
    template <class Visit>
    __device__ void for_each(Visit visit) const {
#pragma unroll 1
        for (int i = first; i < end; i++) {
            const uint4 four = fours[i];
            visit(four.x, 4 * i), visit(four.y, 4 * i + 1), visit(four.z, 4 * i + 2),
                visit(four.w, 4 * i + 3);
        }
    }
};

struct HeldSearch {
    SelectMemory &memory;
    Scanner &scanner;
    const selection &out;
    int row, n_keys;
    const int32_t *pages;
    bool lists_positions = false; // and not their slots
    key_search search = begin_search_over(POSITION_BITS, out.top_k);

    __device__ int32_t *list() const { return out.keys + (int64_t)row * out.top_k; }

    // Thread 0 has the highest.
    __device__ static int first_bin() { return BINS - (threadIdx.x + 1) * THREAD_BINS; }

    __device__ void clear_counts() const {
        static_assert(THREAD_BINS == 8);
        int4 *own = reinterpret_cast<int4 *>(memory.counts + first_bin());
        own[0] = own[1] = {};
    }

    __device__ picked_bin pick_from(const int *counts) {
        const int4 *own = reinterpret_cast<const int4 *>(counts + first_bin());
        const int4 low = own[0], high = own[1];
        const int32_t bins[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        const int sum = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
        clear_counts();
        const int need = search.need - scanner.over_threads(sum).before;
        if (need > 0 && need <= sum) {
            picked_bin pick = pick_among(bins, THREAD_BINS, need);
            pick.bin += first_bin();
            memory.pick = pick;
        }
        __syncthreads();
        return memory.pick;
    }

    template <class PositionAt>
    __device__ void write_slots(int count, PositionAt position_at) const {
        constexpr int AT_ONCE = 4;
        for (int first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
            int slots[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const unsigned position = first + i * THREADS < count ? position_at(first + i * THREADS) : 0;
                slots[i] = lists_positions
                               ? position
                               : pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (first + i * THREADS < count)
                    list()[first + i * THREADS] = slots[i];
        }
        if (threadIdx.x == 0)
            out.counts[row] = count;
    }

    // For a row that sees no more than top_k keys.
    __device__ void list_all() const {
        write_slots(n_keys, [](int i) { return i; });
    }

    __device__ void count_first_pass(uint4 four) const {
        for (const uint32_t order : {four.x, four.y, four.z, four.w})
            atomicAdd(&memory.counts[order >> (SCORE_BITS - PASS_BITS)], 1);
    }

    // The pass takes the highest bins, so that no key needs a branch.
    __device__ void count_held(const HeldOrders &held, int n_bits) const {
        const int shift = search.open_bits - POSITION_BITS - n_bits;
        const uint32_t lowest = search.prefix << n_bits, n_bins = 1 << n_bits;
        int *counts = memory.counts + BINS - n_bins;
        held.for_each(
            [&](uint32_t order, int) { atomicAdd(counts + min((order >> shift) - lowest, n_bins), 1); });
    }

    // Fixes the score's open bits. A whole row comes with its first pass counted.
    __device__ void narrow_held(const HeldOrders &held) {
#pragma unroll 1
        while (!search.has_ended && search.open_bits > POSITION_BITS) {
            const int n_bits = min(PASS_BITS, search.open_bits - POSITION_BITS);
            if (search.open_bits < SCORE_BITS + POSITION_BITS) {
                count_held(held, n_bits);
                __syncthreads();
            }
            picked_bin pick = pick_from(memory.counts);
            pick.bin -= BINS - (1 << n_bits);
            narrow_search_by(&search, &pick, n_bits);
        }
    }

    // Raises the first keys of the tied order above it, as many as can win.
    __device__ void break_ties(const HeldOrders &held, uint32_t tied) {
        constexpr int ABOVE = 1 << 16; // one scan counts both kinds
        int tally = 0;
        held.for_each([&](uint32_t order, int) { tally += order > tied ? ABOVE : order == tied; });
        const Scan scan = scanner.over_threads(tally);
        int n_wanted = out.top_k - scan.total / ABOVE - scan.before % ABOVE;
        held.for_each([&](uint32_t order, int index) {
            if (order == tied && n_wanted-- > 0)
                memory.orders[index] = tied + 1;
        });
    }

    __device__ void list_winners(const HeldOrders &held) {
        uint32_t least = least_order(search);
        if (!search.has_ended)
            break_ties(held, least++);
        int count = 0;
        held.for_each([&](uint32_t order, int) { count += order >= least; });
        uint16_t *next = memory.winners + scanner.over_threads(count).before;
        held.for_each([&](uint32_t order, int index) {
            if (order >= least)
                *next++ = index;
        });
    }

    __device__ void end_search(int n_held, bool holds_row) {
        __syncthreads();
        const HeldOrders held(memory.orders, n_held);
        narrow_held(held);
        list_winners(held);
        __syncthreads();
        write_slots(out.top_k, [&](int i) {
            return holds_row ? memory.winners[i] : memory.survivors.positions[memory.winners[i]];
        });
    }
};

} // namespace indexer
